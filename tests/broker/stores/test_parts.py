"""One contract for revocations, approvals, papers and events, embedded and in a fleet."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.scope import Scope
from broker.stores.interface import APPROVALS, REVOCATIONS
from policies.errors import Code, ExeatError, Refusal
from tests.support.claims import acts, ask, case, join

OTHERS = Scope(roots=frozenset({("local", "other")}))


def test_revocations_reach_every_replica_and_the_log(stores, replica):
    heard, revocations = queue.Queue(), stores.revocations
    replica.events.subscribe(REVOCATIONS, heard.put)
    empty = replica.revocations.version()
    assert revocations.revoke("acme", "lead/a", by="ops")
    assert heard.get(timeout=30) == {}
    version, [only] = replica.revocations.current()
    assert (only.subject, only.by) == ("lead/a", "ops")
    assert not revocations.revoke("acme", "lead/a", by="ops")
    assert revocations.version() == version != empty
    assert revocations.current(OTHERS) == (version, [])
    assert revocations.revoke_link("acme", "f" * 64, by="ops")
    assert not revocations.unrevoke("acme", "f" * 64, by="ops")
    assert not revocations.unrevoke("acme", "lead", by="ops")
    assert revocations.unrevoke("acme", "lead/a", by="admin")
    assert [each.kind for each in replica.revocations.current()[1]] == ["link"]
    assert [act.get("link") for act in acts(stores, "revoke")] == [None, "f" * 64]
    assert [act["by"] for act in acts(stores, "unrevoke")] == ["admin"]
    for project, path in (("acme", "lead//a"), ("a\0", "lead")):
        with pytest.raises(ExeatError, match="is not"):
            revocations.revoke(project, path, by="ops")


def test_with_a_broken_log_a_no_takes_effect_and_a_yes_does_not(stores, monkeypatch):
    def full(*_):
        raise Refusal(Code.DISK_FULL, "the disk is full")

    writer = join(stores)
    stores.approvals.file(case(writer), 5)
    ask(stores, writer)
    monkeypatch.setattr(stores.archive, "recording", full)
    for act in (
        lambda: stores.revocations.revoke("acme", "other", by="ops"),
        lambda: stores.revocations.unrevoke("acme", "other", by="ops"),
        lambda: stores.ledger.top_up(stores.ledger.accounts()[0], {"bytes": 1}, by="ops"),
        lambda: stores.approvals.approve(case(writer).id, by="ops"),
        lambda: stores.approvals.deny(case(writer).id, by="ops"),
    ):
        with pytest.raises(ExeatError, match="full"):
            act()
    assert len(stores.revocations.current()[1]) == 1
    assert stores.ledger.accounts()[0].bytes_limit == 8000
    assert not stores.approvals.close(writer, case(writer).id).approved


def test_a_request_is_shown_answered_once_and_collected_by_its_holder(stores, replica):
    writer, heard = join(stores), queue.Queue()
    held = case(writer)
    assert stores.approvals.file(held, 1) is None
    assert stores.approvals.file(case(writer, body=b"swapped"), 1) is None
    with pytest.raises(Refusal, match="has this id"):
        stores.approvals.file(case(join(stores)), 1)
    with pytest.raises(Refusal, match="1 requests waiting"):
        stores.approvals.file(case(writer, 2), 1)
    [shown] = replica.approvals.cases()
    assert (shown.body, shown.query, shown.asks) == (held.body, held.query, held.asks)
    assert replica.approvals.cases(OTHERS) == []
    for wrong in ({"case_id": held.id, "scope": OTHERS}, {"case_id": held.id[:6]}):
        for answer in (replica.approvals.approve, replica.approvals.deny):
            with pytest.raises(ExeatError, match="no request"):
                answer(by="ops", **wrong)
    assert stores.approvals.unanswered(writer) == {held.id}
    stores.events.subscribe(APPROVALS, heard.put)
    replica.approvals.approve(held.id, by="ops")
    assert heard.get(timeout=30) == {"writers": [writer]}
    with pytest.raises(ExeatError, match="no request"):
        stores.approvals.deny(held.id, by="ops")
    assert stores.approvals.unanswered(writer) == set()
    assert stores.approvals.close(join(stores), held.id) is None
    answer = stores.approvals.close(writer, held.id)
    assert (answer.approved, answer.given.by) == (True, "ops")
    assert stores.approvals.close(writer, held.id) is None
    assert "private" not in str(acts(stores, "approve")[0])


@pytest.mark.parametrize("ending", ["time", "denial", "revocation"])
def test_an_approval_for_a_time_covers_its_like_until_it_ends(stores, clock, ending):
    writer, approvals = join(stores), stores.approvals
    first, like, unlike = case(writer), case(writer, 2), case(writer, 3, likeness="delete")
    for each in (first, like, unlike):
        approvals.file(each, 5)
    with pytest.raises(ExeatError, match="7 days"):
        approvals.approve(first.id, by="ops", seconds=8 * 86400)
    approvals.approve(first.id, by="ops", seconds=60)
    assert approvals.unanswered(writer) == {unlike.id}
    assert approvals.close(writer, first.id) == approvals.close(writer, like.id)
    stores.sweep()
    assert (approvals.find(first.id).body, approvals.find(first.id).query) == (b"", "")
    assert approvals.file(case(writer, 4), 5).given.id == first.id
    if ending == "time":
        clock.now += 61
    elif ending == "denial":
        approvals.deny(first.id, by="ops")
    else:
        stores.revocations.revoke("acme", "lead", by="ops")
    assert approvals.file(case(writer, 5), 5) is None


def test_a_sidecar_cannot_answer_itself_and_its_requests_end_with_it(stores, clock):
    writer, approvals = join(stores), stores.approvals
    assert approvals.file(case(writer, state="approved", until=clock.now + 99), 5) is None
    assert approvals.file(case(writer, 2), 5) is None
    assert approvals.close(writer, case(writer).id) is None
    approvals.file(case(writer, 3), 5)
    approvals.tidy(writer, [case(writer, 3).id])
    assert [each.id for each in approvals.cases()] == [case(writer, 3).id]
    stores.writers.leave(writer, "node")
    stores.sweep()
    assert (approvals.cases(), approvals.unanswered(writer)) == ([], set())


def test_papers(stores, replica, clock):
    papers = stores.papers
    first = papers.put("token", "a", {"name": "é\0", "n": 2**60}, if_version=0)
    assert replica.papers.get("token", "a") == first
    assert first.body == {"name": "é\0", "n": 2**60}
    assert papers.put("token", "a", {}, if_version=0) is None
    second = papers.put("token", "a", {}, if_version=first.version, expires=clock.now + 5)
    assert papers.put("token", "a", {}, if_version=first.version) is None
    assert papers.delete("token", "a", if_version=first.version) is None
    for name in ("a%", "B", "a/é", "b"):
        papers.put("token", name, {})
    papers.put("other", "a", {})
    assert [each.id for each in papers.list("token")] == ["B", "a", "a%", "a/é", "b"]
    assert [each.id for each in papers.list("token", prefix="a", after="a", limit=1)] == ["a%"]
    assert [each.id for each in papers.list("token", prefix="a/")] == ["a/é"]
    clock.now += 5
    assert papers.get("token", "a") is papers.delete("token", "a") is None
    assert papers.put("token", "a", {}, if_version=second.version) is None
    third = papers.put("token", "a", {}, if_version=0)
    stores.sweep()
    assert (papers.delete("token", "a"), papers.delete("token", "a")) == (third, None)
    for name in ("a\0", "\ud800", "x" * 2000):
        assert papers.get("token", name) is None
        with pytest.raises(ExeatError, match="cannot be a name"):
            papers.put("token", name, {})


def test_racing_updates_of_a_paper_lose_none(stores, replica):
    def count(papers):
        while True:
            old = papers.get("counter", "n")
            if papers.put("counter", "n", {"n": old.body["n"] + 1}, if_version=old.version):
                return

    stores.papers.put("counter", "n", {"n": 0})
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count, [stores.papers, replica.papers] * 12))
    assert stores.papers.get("counter", "n").body == {"n": 24}


def test_events_outlive_a_failing_subscriber_and_stop_when_cancelled(stores, replica):
    here, there = queue.Queue(), queue.Queue()
    replica.events.subscribe("news", lambda message: 1 / 0)
    cancel = replica.events.subscribe("news", there.put)
    replica.events.subscribe("end", there.put)
    stores.events.subscribe("news", here.put)
    stores.events.publish("news", {"n": 1})
    assert here.get(timeout=30) == there.get(timeout=30) == {"n": 1}
    cancel()
    stores.events.publish("news", {"n": 2})
    stores.events.publish("end", {})
    assert there.get(timeout=30) == {}
    assert stores.healthy()


def test_one_writer_cannot_fill_the_approvals_by_renaming_its_sandbox(stores, monkeypatch):
    monkeypatch.setattr("broker.approvals.MAX_HELD", 2)
    writer = join(stores)
    for number in (1, 2):
        stores.approvals.file(case(writer, number, sandbox=f"box{number}"), 5)
    with pytest.raises(Refusal, match="this sidecar has 2"):
        stores.approvals.file(case(writer, 3, sandbox="box3"), 5)
    assert stores.approvals.file(case(join(stores), 4), 5) is None
