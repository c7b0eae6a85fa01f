import asyncio
import errno
import os
from types import MappingProxyType

import pytest

from broker.audit import audit_rows, journal_records, segment_files
from broker.recorder import REFUSAL_BURST, REFUSALS_A_SECOND
from broker.verify import verify
from policies.errors import Code, Refusal
from tests.support.brokers import Clock, decide, family, open_broker, recorder_for, until
from tokenizer.secret import Secret


def finish(recorder, decision_id, **more):
    recorder.outcome(decision_id, **{"status": 200, "bytes_sent": 1, "bytes_received": 2} | more)


async def test_a_row_joins_context_decision_and_outcome(home):
    clock, secret = Clock(), Secret("github", b"the-real-token-value", "env:TOKEN", "7")
    async with open_broker(home, clock=clock) as broker:
        recorder = recorder_for(broker, family(home, "a", task="42"))
        decision_id = decide(recorder, "/x", query=["q"], secrets=[secret], detail={"rules": [0]})
        await broker.flushed()
        assert [(row.outcome, row.status) for row in audit_rows(home)] == [("open", None)]
        clock.now += 0.5
        finish(recorder, decision_id, scrubbed=True, address="192.0.2.1")
    [row] = audit_rows(home, "acme")
    assert (row.time, row.decision_id) == ("2026-03-01T12:00:00.000000Z", decision_id)
    assert (row.agent, row.task, row.launched_by) == ("lead/a/42", "42", "launcher")
    assert (row.decision, row.outcome, row.code, row.status) == ("allow", "complete", None, 200)
    assert (row.bytes_sent, row.bytes_received, row.duration_ms) == (1, 2, 500)
    assert (row.path, row.query, row.detail, row.scrubbed) == ("/x", ("q",), {"rules": [0]}, True)
    assert row.secret_versions == ({"name": "github", "source": "env:TOKEN", "version": "7"},)
    assert b"real-token" not in segment_files(home)[0].read_bytes()
    assert list(audit_rows(home, "other")) == []


async def test_the_ways_a_request_can_end(home):
    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home))
        decide(recorder, code=Code.NOT_ALLOWED)
        finish(recorder, decide(recorder), status=None, code=Code.SELF_DIAL, refused=True)
        finish(recorder, decide(recorder), code=Code.BUDGET_SPENT)
        decide(recorder)
    assert [(row.decision, row.outcome, row.code, row.status) for row in audit_rows(home)] == [
        ("deny", "refused", "not_allowed", 403),
        ("deny", "refused", "self_dial", 403),
        ("allow", "failed", "budget_spent", 200),
        ("allow", "unknown", None, None),
    ]


async def test_rows_of_several_writers_come_in_time_order(home):
    clock, chain = Clock(), family(home)
    async with open_broker(home, clock=clock) as one, open_broker(home, clock=clock) as two:
        for broker, second in [(one, 3), (two, 2), (one, 1), (two, 4)]:
            clock.now = second
            decide(recorder_for(broker, chain), f"/{second}")
    assert [row.path for row in audit_rows(home)] == ["/1", "/2", "/3", "/4"]


async def test_any_text_is_recorded_and_bounded(home):
    circle = []
    circle.append(circle)
    odd = MappingProxyType({1: {2**70}, "circle": circle, "bytes": b"\xff"})
    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home), sandbox="caf\udce9")
        decide(recorder, '/\udcff\n"}\0', detail=odd)
        wide = {"refs": [["r" * 999] * 99] * 99, "reason": "kept"}
        decide(recorder, "/" + "p" * 99_999, query=["q" * 999] * 999, detail=wide)
    strange, long = audit_rows(home)
    assert (strange.path, strange.sandbox) == ('/\\udcff\n"}\0', "caf\\udce9")
    assert (len(long.path), long.detail) == (2048, {"reason": "kept"})
    assert segment_files(home)[0].stat().st_size < 16_000
    assert verify(home).ok


async def test_what_an_agent_wrote_cannot_crowd_the_approver_out_of_a_record(home):
    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home))
        for last in range(0, 256, 8):
            paths = ["p" * 256] * 31 + ["p" * last]
            decide(recorder, detail={"paths": paths, "approval": {"id": "1", "by": "operator"}})
    assert {row.approver for row in audit_rows(home)} == {"operator"}


async def test_a_turn_is_one_write_and_a_cancelled_waiter_harms_no_other(home, monkeypatch):
    async with open_broker(home) as broker:
        recorder, writes, write = recorder_for(broker, family(home)), [], os.write
        monkeypatch.setattr(os, "write", lambda fd, data: writes.append(fd) or write(fd, data))
        waiters = [decide(recorder) and broker.flushed() for _ in range(3)]
        waiters[0].cancel()
        await asyncio.gather(*waiters[1:])
        assert len(writes) == 1
        assert len(list(audit_rows(home))) == 3


async def test_a_flood_of_refusals_is_counted_and_hides_nothing_else(home):
    clock, chain = Clock(), family(home)
    async with open_broker(home, clock=clock) as broker:
        noisy = recorder_for(broker, chain)
        ids = {decide(noisy, code=Code.NOT_ALLOWED) for _ in range(REFUSAL_BURST + 500)}
        decide(recorder_for(broker, chain), "/after-a-reload", code=Code.BAD_HOST)
        decide(noisy, "/misuse", code=Code.PLACEHOLDER_MISUSE)
        decide(noisy, "/allowed")
        decide(recorder_for(broker, chain, "quiet"), "/neighbour", code=Code.NOT_ALLOWED)
        clock.now += 2 / REFUSALS_A_SECOND
        decide(noisy, "/later", code=Code.NOT_ALLOWED)
    rows = list(audit_rows(home))
    assert [(row.code, row.count) for row in rows if not row.path] == [
        ("not_allowed", 500),
        ("bad_host", 1),
    ]
    assert {row.path for row in rows} == {"", "/", "/misuse", "/allowed", "/neighbour", "/later"}
    assert ids <= {row.decision_id for row in rows}


async def test_segments_roll_and_an_outcome_finds_its_decision(home):
    async with open_broker(home, segment_size=2000) as broker:
        recorder = recorder_for(broker, family(home))
        first = decide(recorder, "/" + "x" * 2000)
        await until(lambda: len(segment_files(home)) == 2)
        await asyncio.sleep(0.1)
        finish(recorder, decide(recorder))
        finish(recorder, first)
    assert [row.outcome for row in audit_rows(home)] == ["complete", "complete"]
    report = verify(home)
    assert (report.problems, report.notes) == ([], [])


async def test_a_segment_removed_under_its_writer_is_replaced_and_missed(home):
    async with open_broker(home):
        [removed] = segment_files(home)
        removed.unlink()
        await until(lambda: segment_files(home))
    assert [(found.kind, found.segment) for found in verify(home).problems] == [
        ("missing", removed.name)
    ]


async def test_a_long_outage_keeps_outcomes_and_counts_what_it_drops(home, monkeypatch):
    def fail_part_way(descriptor, data, write=os.write):
        write(descriptor, data[:-10])
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr("broker.journal.MAX_BACKLOG_REFUSALS", 100)
    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home))
        left = decide(recorder, "/left")
        await broker.flushed()
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", fail_part_way)
            for _ in range(130):
                decide(recorder)
                with pytest.raises(Refusal) as caught:
                    await broker.flushed()
                assert caught.value.code is Code.JOURNAL_FAILED
            finish(recorder, left)
            await asyncio.sleep(0)
            assert not broker.healthy()
            assert [row.path for row in audit_rows(home)] == ["/left"]
        await until(broker.healthy)
    first, *rest = audit_rows(home)
    assert first.outcome == "complete"
    assert [(row.decision, row.code) for row in rest] == [("deny", "journal_failed")] * 100
    assert [gap["refusals"] for gap in journal_records(home, "gap")] == [30]
    assert verify(home).ok


async def test_nothing_is_allowed_while_records_cannot_reach_the_disk(home, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            decide(recorder)
            await until(lambda: not broker.healthy())
            decide(recorder)
            with pytest.raises(Refusal, match="Input/output error"):
                await broker.flushed()
        await until(broker.healthy)
    with pytest.raises(Refusal, match="closed"):
        await broker.flushed()
    assert [row.decision for row in audit_rows(home)] == ["allow", "deny"]
