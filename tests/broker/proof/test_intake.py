from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

from broker.acts import record_act
from broker.proof.intake import receive
from broker.proof.shipment import Rejected
from broker.verify import verify_archive
from tests.support.archives import NOW, Pen, context, kinds, link, paths, stored

on_files = pytest.mark.parametrize("postgres", ["files"], indirect=True)


@pytest.fixture
def pen(archive):
    pen = Pen(archive).requests("/a")
    pen.ship()
    return pen


def test_a_repeat_is_stored_once(archive, pen):
    pen.requests("/b", number=2)
    with ThreadPoolExecutor(2) as pool:
        sizes = set(pool.map(lambda _: receive(archive, "ci", pen.shipment(0)).size, range(2)))
    assert (sizes, paths(archive)) == ({len(pen.data)}, ["/a", "/b"])


def test_a_gap_is_answered_with_where_to_resume(archive, pen):
    skipped = len(pen.write(pen.decision("/b")).data)
    receipt = receive(archive, "ci", pen.write(pen.decision("/c")).shipment(skipped))
    assert (receipt.size, paths(archive)) == (pen.sent, ["/a"])


def test_a_repeated_roll_or_close_changes_nothing(archive, pen):
    for end in ("rolled", "closed"):
        again = pen.shipment(0, end)
        assert pen.ship(end) == receive(archive, "ci", again)
    assert [entry.state for entry in archive.segments()] == ["closed", "closed"]


def test_a_rewrite_or_a_fork_is_refused(archive, pen):
    forger = Pen(archive, writer=pen.writer).requests("/x")
    assert len(forger.data) == pen.sent
    with pytest.raises(Rejected, match="not the records that the broker holds"):
        forger.ship()
    with pytest.raises(Rejected, match="record 5 of part 1 does not follow"):
        receive(archive, "ci", forger.write(forger.decision("/y")).shipment(pen.sent))
    assert paths(archive) == ["/a"]


def test_a_journal_cannot_end_early_go_on_after_its_end_or_skip_a_part(archive, pen):
    early = pen.shipment(0, "closed").model_copy(update={"lines": ""})
    with pytest.raises(Rejected, match="goes on after"):
        receive(archive, "ci", early)
    with pytest.raises(Rejected, match="lacks the end of part 1"):
        receive(archive, "ci", pen.shipment().model_copy(update={"part": 2}))
    pen.ship("closed")
    with pytest.raises(Rejected, match="has ended"):
        pen.write(pen.decision()).ship()


def test_a_writer_is_its_identitys(archive, pen):
    archive.entitle("other", "local", "test", "lead")
    with pytest.raises(Rejected, match="another identity's"):
        receive(archive, "other", pen.write(pen.decision("/b")).shipment())
    assert paths(archive) == ["/a"]


@on_files
def test_a_local_writers_name_cannot_be_taken(archive, home):
    record_act(home, "revoke", {})
    with pytest.raises(Rejected, match="another identity's"):
        Pen(archive, writer=archive.segment(1).writer).ship()


def test_a_silent_journal_is_abandoned_even_at_a_roll(archive, pen, clock):
    pen.ship("rolled")
    assert verify_archive(archive).notes == []
    clock.now += 121
    report = verify_archive(archive)
    assert (report.ok, kinds(report.notes), report.abandoned) == (True, [("abandoned", None)], 1)
    pen.ship("closed")
    assert verify_archive(archive).notes == []


def test_records_of_bound_agents_those_below_and_nobody_are_taken(archive, pen):
    about = {"type": "sandbox", "time": NOW, "act": "create", "project": "test"}
    pen.write(context("lead/tests/t1", 2), context("unbound", 3, issuer="-"), about)
    pen.write(pen.decision("/\0"), b'{"type":"gap","time":1e3,"refusals":1,"others":0}').ship()
    assert len(stored(archive)) == 9


def twice(pen):
    return b'{"type":"revoke",' + orjson.dumps(pen.decision())[1:]


def nested(pen):
    return orjson.dumps(pen.decision(detail={"a": "X"})).replace(b'"X"', b"[" * 500 + b"]" * 500)


BAD = {
    **{
        act: (lambda pen, act=act: {"type": act, "time": NOW}, "may not write")
        for act in ("revoke", "approve", "prune", "forfeit", "budget_grant", "new")
    },
    "no type": (lambda pen: {"time": NOW}, "may not write"),
    "a list as type": (lambda pen: {"type": [], "time": NOW}, "may not write"),
    "two types": (twice, "two members"),
    "type not first": (lambda pen: {"time": NOW} | pen.decision(), "start with its type"),
    "another agent": (lambda pen: context("payroll"), "never bound"),
    "a longer name": (lambda pen: context("leader"), "never bound"),
    "another project": (lambda pen: context(project="other"), "never bound"),
    "another issuer": (lambda pen: context(issuer="other"), "never bound"),
    "no agent": (lambda pen: context("", issuer=""), "never bound"),
    "another's usage": (lambda pen: context("x", type="usage", lease="l"), "never bound"),
    "another's sandbox": (lambda pen: context("x", type="sandbox", act="exec"), "never bound"),
    "another's links": (lambda pen: context(links=[link("payroll")]), "links are not"),
    "an agent smuggled in": (lambda pen: pen.decision(agent="payroll"), "unknown member"),
    "another's outcome": (lambda pen: pen.outcome({"id": "ab" * 8 + "-1"}), "another writer's"),
    "a second header": (lambda pen: orjson.loads(pen.data.split(b',"hash"')[0] + b"}"), "header"),
    "text as time": (lambda pen: pen.decision(time="1"), "its time"),
    "a time past the calendar": (lambda pen: pen.decision(time=1e18), "its time"),
    "negative bytes": (lambda pen: pen.outcome(pen.decision(), sent=-1), "its sent"),
    "too many bytes": (lambda pen: pen.outcome(pen.decision(), sent=2**63), "its sent"),
    "a list as host": (lambda pen: pen.decision(host=[]), "its host"),
    "half a secret": (lambda pen: pen.decision(secrets=[["key"]]), "its secrets"),
    "not JSON": (lambda pen: b'{"type":oops}', "not JSON"),
    "not an object": (lambda pen: b"[1]", "not JSON|does not follow"),
    "too deep": (nested, "too deeply"),
}


@on_files
@pytest.mark.parametrize("case", BAD)
def test_a_forged_or_malformed_record_is_refused_with_its_whole_shipment(archive, pen, case):
    make, why = BAD[case]
    with pytest.raises(Rejected, match=f"record 6 of part 1.*({why})"):
        pen.write(pen.decision("/b"), make(pen)).ship()
    assert paths(archive) == ["/a"]


def test_one_identitys_binding_is_not_anothers(archive, pen):
    with pytest.raises(Rejected, match="never bound"):
        Pen(archive, "other", agents=["triage"]).requests("/b").ship()
