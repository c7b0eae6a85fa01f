import asyncio
import time

import pytest

from broker.audit import journal_records
from broker.database import open_database
from broker.home import private_folder
from broker.minting import extend, mint, mint_held
from broker.revocations import MIGRATIONS, revoke, revoke_link, unrevoke
from broker.verify import verify
from policies.errors import ExeatError, Refusal
from policies.grants import Grant
from tests.support.brokers import agents, family, open_broker, until


async def test_a_running_broker_hears_of_a_revocation_and_of_its_undoing(home):
    heard = asyncio.Queue()
    below = [family(home, "a"), family(home, "a", task="42")]
    beside = [family(home), family(home, "b"), family(home, task="ab")]
    beside += [family(home, "a", project="other"), mint(home, "acme", agents(a={}), "a")]
    async with open_broker(home) as broker, asyncio.timeout(10):
        broker.on_revocation(lambda: heard.put_nowait(list(map(broker.revoked, below + beside))))
        assert revoke(home, "acme", "lead/a", by="admin")
        assert await heard.get() == [True] * 2 + [False] * 5
        assert unrevoke(home, "acme", "lead/a", by="admin")
        assert await heard.get() == [False] * 7
    acts = journal_records(home, "revoke", "unrevoke")
    assert [(act["type"], act["agent"], act["by"]) for act in acts] == [
        ("revoke", "lead/a", "admin"),
        ("unrevoke", "lead/a", "admin"),
    ]
    assert (verify(home).ok, verify(home).notes) == (True, [])


async def test_a_revocation_outlasts_restarts_and_new_chains(home):
    assert revoke(home, "acme", "lead", by="admin")
    assert not revoke(home, "acme", "lead", by="admin")
    assert not unrevoke(home, "acme", "lead/a", by="admin")
    async with open_broker(home) as broker:
        assert broker.revoked(family(home, "a"))


async def test_a_revoked_link_covers_only_the_chains_that_have_it(home):
    below, minted_again = family(home, "a", task="42"), family(home, "a", task="42")
    assert revoke_link(home, "acme", below.links[1].id, by="admin")
    async with open_broker(home) as broker:
        assert (broker.revoked(below), broker.revoked(minted_again)) == (True, False)


async def test_a_list_in_the_first_format_keeps_its_revocations(home):
    db = open_database(private_folder(home) / "revocations.db", MIGRATIONS[:1])
    db.execute("INSERT INTO revocations VALUES ('local', 'acme', 'path', 'lead/a', 0)")
    db.close()
    async with open_broker(home) as broker:
        assert (broker.revoked(family(home, "a")), broker.revoked(family(home))) == (True, False)


async def test_a_list_that_cannot_be_read_refuses_everyone_until_it_can(home, monkeypatch):
    monkeypatch.setattr("broker.local.MAX_REVOCATION_AGE", 0.3)
    chain, heard = family(home), []
    async with open_broker(home) as broker:
        broker.on_revocation(lambda: heard.append(True))
        (home / "revocations.db").rename(home / "away")
        await until(lambda: heard)
        with pytest.raises(Refusal) as caught:
            broker.revoked(chain)
        assert (caught.value.code.status, broker.healthy()) == (503, False)
        (home / "away").rename(home / "revocations.db")
        await until(broker.healthy)
        assert not broker.revoked(chain)


@pytest.mark.parametrize("path", ["", "lead/", "lead/*"])
def test_a_path_that_could_match_nobody_is_an_error(home, path):
    with pytest.raises(ExeatError, match="not an agent's path"):
        revoke(home, "acme", path, by="admin")


async def test_a_revoked_agent_is_cut_off_below_its_parents_tasks_too(home):
    task = mint_held(home, "acme", agents(lead={}), "lead", "42")
    a, b = (extend(task, name, Grant(), None, time.time()).chain for name in "ab")
    assert revoke(home, "acme", "lead/a", by="admin")
    async with open_broker(home) as broker:
        assert list(map(broker.revoked, (a, b, task.chain))) == [True, False, False]
