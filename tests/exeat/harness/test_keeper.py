"""A check of a caller's rights, and an attachment that overtakes it."""

import asyncio

import pytest

from exeat.config.access import Team
from exeat.sandboxes.api.currency import Currency
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.api.vouching import Caller
from exeat.service.errors import Forbidden
from tests.support.lasting import Yard

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("gives_up", [False, True])
async def test_nobody_slips_in_while_an_agent_is_being_attached(tmp_path, monkeypatch, gives_up):
    def launcher(team):
        roles, teams = {"launcher": {team}}, {"web": Team(agents=("lead",))}
        caller = Caller(name=team, kind="program", id=team, roles=roles, teams=teams)
        return caller.principal(yard.station.config)

    async with Yard(tmp_path, monkeypatch, {"agents": {"lead": {}}}) as yard:
        keeper = Keeper(yard.station, yard.manager, Currency(yard.station.config))
        await yard.create("box", visibility="everyone")
        attaching = asyncio.create_task(keeper.attach(launcher("web"), "box", "lead", None))
        await asyncio.sleep(0)
        if gives_up:
            attaching.cancel()
        with pytest.raises(Forbidden):
            async with keeper.using(launcher("data"), "box"):
                pass
        await asyncio.wait([attaching])
