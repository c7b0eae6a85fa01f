from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.proof.ranges import Ranges
from broker.proof.retention import tidy
from broker.proof.shipment import Rejected
from broker.verify import verify_archive
from tests.support.archives import Pen, context, kinds, paths, stored

DAY = 86_400


def prune(archive, keep=DAY, **more):
    return tidy(archive, **{"keep": keep, "compress_after": None, "by": "ops", **more})


def totals(archive):
    summed = Counter()
    for record in stored(archive, "prune"):
        for account in record["accounts"]:
            summed.update({(account["agent"], n): account[n] for n in ("sent", "unknown")})
    return +summed


def held(archive):
    return sorted(number for number, _ in archive.shelf.holdings())


@pytest.fixture
def aged(archive, clock):
    """An old segment with two requests, and a new one with one."""
    Pen(archive).requests("/a", "/b").ship("closed")
    clock.now += 2 * DAY
    Pen(archive).requests("/c").ship("closed")


def test_old_segments_go_on_the_record_and_the_rest_verifies(archive, aged):
    assert (prune(archive, dry_run=True).pruned, held(archive)) == (1, [1, 2])
    done = prune(archive)
    assert (done.pruned, done.records, paths(archive), held(archive)) == (1, 6, ["/c"], [2, 3])
    [record] = stored(archive, "prune")
    account = {"issuer": "local", "project": "test", "agent": "lead"}
    assert (record["by"], record["segments"]) == ("ops", [[1, 1]])
    assert record["accounts"] == [account | {"sent": 20, "received": 200, "unknown": 0}]
    report = verify_archive(archive)
    assert (report.problems, report.pruned, report.segments) == ([], 1, 2)
    assert prune(archive).pruned == 0


def test_totals_and_forfeits_outlive_the_pruning_of_prune_records(archive, aged, clock):
    for _ in range(2):
        archive.record("forfeit", {"lease": "l", "meter": "bytes", "forfeited": 7})
    for _ in range(3):
        prune(archive)
        clock.now += 2 * DAY
        archive.record("tick", {})
    assert archive.segment(3).state == "pruned"
    assert totals(archive) == {("lead", "sent"): 30}
    forfeits = [each for record in stored(archive, "prune") for each in record["forfeits"]]
    assert [each["forfeited"] for each in forfeits] == [7]
    assert verify_archive(archive).problems == []


def test_a_segment_stays_while_a_request_in_it_is_open(archive, clock):
    pen = Pen(archive)
    pen.write(context(), slow := pen.decision()).ship("rolled")
    pen.requests("/b").ship("rolled")
    clock.now += 2 * DAY
    pen.ship()
    done = prune(archive)
    assert (done.pruned, done.held) == (0, 2)
    pen.write(pen.outcome(slow, sent=5)).ship()
    assert (prune(archive).pruned, totals(archive)) == (2, {("lead", "sent"): 15})


def test_an_abandoned_journal_is_pruned_and_cannot_come_back(archive, clock):
    pen = Pen(archive)
    pen.write(context(), pen.decision()).ship()
    clock.now += 2 * DAY
    assert (prune(archive).pruned, totals(archive)) == (1, {("lead", "unknown"): 1})
    with pytest.raises(Rejected, match="pruned"):
        pen.ship("closed")


def test_evidence_of_tampering_is_kept(archive, aged, meddler):
    meddler.change(1, lambda data: data.replace(b'"/a"', b'"/x"'))
    done = prune(archive)
    assert (done.pruned, kinds(done.problems), held(archive)) == (0, [("edited", 3)], [1, 2])


def test_pruning_off_the_record_shows_even_with_the_key(archive, aged):
    entry = archive.segment(1)
    with archive.shelf.editing("x") as edit:
        archive.advance(edit, entry, archive.keys.head(entry.token, 1)._replace(state="pruned"))
    assert kinds(verify_archive(archive).problems) == [("unrecorded", None)]


def test_a_forged_head_does_not_get_records_removed(archive, aged, meddler):
    prune(archive)
    meddler.set_head(2, archive.segment(1).token)
    prune(archive)
    assert 2 in held(archive)


@pytest.mark.parametrize("step", ["advance", "discard"])
def test_a_crash_while_pruning_counts_nothing_twice(archive, aged, monkeypatch, step):
    owner = archive if step == "advance" else archive.shelf
    real = getattr(owner, step)

    def crash(*arguments):
        if step == "discard" or arguments[2].state == "pruned":
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, crash)
        prune(archive)
    assert verify_archive(archive).problems == []
    prune(archive)
    assert (totals(archive), held(archive)) == ({("lead", "sent"): 20}, [2, 3])
    assert verify_archive(archive).problems == []


def test_replicas_that_prune_at_once_count_each_segment_once(archive, clock, monkeypatch):
    monkeypatch.setattr("broker.proof.retention.AT_ONCE", 2)
    for _ in range(9):
        Pen(archive).requests("/a").ship("closed")
    clock.now += 2 * DAY
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: prune(archive, compress_after=0), range(3)))
    assert [problem for run in runs for problem in run.problems] == []
    assert (totals(archive), verify_archive(archive).problems) == ({("lead", "sent"): 90}, [])


def test_pruning_under_a_running_check_raises_no_alarm(archive, clock):
    for _ in range(3):
        Pen(archive).requests("/a").ship("closed")
    clock.now += 2 * DAY
    archive.record("tick", {})
    report = verify_archive(archive, progress=lambda *_: prune(archive))
    assert (report.problems, report.pruned) == ([], 2)


def test_only_sealed_segments_are_compressed_and_only_once(archive, aged):
    Pen(archive).requests("/d").ship()
    assert prune(archive, None, compress_after=DAY).compressed == 1
    assert prune(archive, None, compress_after=0).compressed == 1
    assert sorted(archive.shelf.holdings()) == [(1, False), (2, False), (3, True)]
    assert (verify_archive(archive).problems, paths(archive)) == ([], ["/a", "/b", "/c", "/d"])


@pytest.mark.parametrize("postgres", ["files"], indirect=True)
def test_a_crash_while_compressing_and_a_damaged_compressed_file(archive, aged, home):
    plain = home / "journal" / archive.segment(1).name
    packed = plain.with_suffix(".jsonl.zst")
    plain.with_name(f".{plain.name}.new").write_bytes(b"half")
    assert verify_archive(archive).problems == []
    prune(archive, None, compress_after=DAY)
    assert (plain.exists(), verify_archive(archive).problems) == (False, [])
    for damaged in (packed.read_bytes()[:-40], b"not zstd"):
        packed.write_bytes(damaged)
        assert kinds(verify_archive(archive).problems) == [("cut", 1)]


@given(*[st.lists(st.tuples(st.integers(1, 30), st.integers(0, 4)))] * 2)
def test_ranges_behave_as_sets(some, others):
    def members(runs):
        return {number for first, last in runs for number in range(first, last + 1)}

    runs = [[(first, first + more) for first, more in each] for each in (some, others)]
    left, right = Ranges(), Ranges()
    left.update(runs[0])
    right.update(runs[1])
    assert members(left.without(right)) == members(runs[0]) - members(runs[1])
