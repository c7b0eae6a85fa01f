"""An attachment that overtakes a check of rights, and callers that go before their answer."""

import asyncio

import pytest

from exeat.config.access import Team
from exeat.sandboxes.api.currency import Currency
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.api.vouching import Caller
from exeat.sandboxes.terms import Order
from exeat.service.errors import Forbidden
from tests.support.lasting import Yard, until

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


async def test_a_sandbox_that_nobody_could_find_goes_with_its_caller(tmp_path, monkeypatch):
    async def removals():
        return sum(each.get("cause") == "abandoned" for each in yard.records("sandbox")) == 2

    async with Yard(tmp_path, monkeypatch) as yard:
        await yard.create("source")
        wishes = yard.create(), yard.create("named"), yard.manager.fork("source", Order(owner="o"))
        callers = [*map(asyncio.create_task, wishes)]
        await asyncio.sleep(0)
        for caller in callers:
            caller.cancel()
        await until(removals, "their removal", 20)
        await yard.manager.obtain(Order(owner="o", name="named"))
        assert [info.name for info in await yard.manager.list()] == ["source", "named"]
