import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bench.journals import fill
from broker.audit import audit_rows, journal_records, segment_files
from broker.proof.archive import open_archive
from broker.proof.retention import tidy
from broker.records import seal
from broker.scope import Scope
from broker.search.log import open_log
from broker.search.terms import Behind
from tests.support.brokers import decide, family, open_broker, recorder_for
from tests.support.scribe import Scribe

ALL = Scope()


def fresh(log, *fields):
    log.refresh()
    return [tuple(row[name] for name in fields) for row in log.rows(ALL)]


@pytest.fixture
def local(home):
    fill(home, 300, segment_size=30_000)
    with closing(open_archive(home)) as archive:
        log = open_log(archive, home)
        log.refresh()
        yield log


def agrees(log, home):
    return fresh(log, "decision_id") == [(row.decision_id,) for row in audit_rows(home)]


def test_only_what_is_new_is_read(log, scribe, monkeypatch):
    with scribe:
        for _ in range(50):
            scribe.request()
    log.refresh()
    read, lines = [], log.archive.lines
    monkeypatch.setattr(log.archive, "lines", lambda *a: (read.append(x) or x for x in lines(*a)))
    log.refresh()
    assert read == []
    scribe.request(path="/new")
    assert fresh(log, "path")[-2:] == [("/",), ("/new",)]
    assert len(read) == 3  # the last that it knew, to see that it is still there, and two more


BAD_DECISIONS = [
    *({"time": value} for value in ("noon", -1, 1e300, None)),
    *({name: value} for name in ("host", "path", "method", "id") for value in (1, None, {})),
    *({"port": value} for value in (2**63, "443", -1, 1.5)),
    *({"secrets": value} for value in ("github", [1], [[1, 2, 3]], [["a"]])),
    *({"context": value} for value in (99, [], None)),
    *({"query": [{}]}, {"detail": [1]}, {"code": {}}, {"path": "x" * 300_000}),
    *({"type": "count", "code": "not_allowed", "count": value} for value in (-1, 2**63, "9")),
]
BAD_LINES = [
    *(b"{nonsense}", b'{"a":1}', b'{"type":7,"time":1}', b'{"type":"\\ud800","time":1}'),
    b'{"type":"context","context":5}',
    b'{"type":"usage","time":1,"deep":' + b"[" * 500 + b"]" * 500 + b"}",
]


def test_malformed_records_are_counted_and_stop_nothing(log, scribe):
    with scribe:
        waiting = scribe.decision(path="/first")
        for members in BAD_DECISIONS:
            scribe.decision(**members)
        scribe.write(*BAD_LINES)
        outcomes = [
            {"sent": -5},
            {"sent": 2**63},
            {"received": "1"},
            {"status": 2**40},
            {"code": 1},
        ]
        for members in outcomes:
            scribe.outcome(waiting, **members)
        scribe.request(path="/last")
    assert fresh(log, "path", "outcome") == [("/first", "open"), ("/last", "complete")]
    [flaw] = log.flaws(ALL)
    assert (flaw.record, flaw.count) == (4, len(BAD_DECISIONS + BAD_LINES + outcomes))


def test_odd_but_well_formed_records_break_no_question(log, scribe):
    detail = {"approval": [1], "rules": {"0": 1}, "text": "\0"}
    with scribe:
        odd = scribe.request(
            "a\0", host="\0\t\\N", detail=detail, secrets=[["\0", {}, None], [r"\u0000", "", ""]]
        )
        for _ in range(1100):  # their sum is too large for 64 bits
            scribe.request(sent=2**53 - 1)
    log.refresh()
    assert log.flaws(ALL) == []
    assert log.totals(ALL)[0]["bytes_sent"] > 2**63
    assert len(log.totals(ALL, by=["secret", "host", "agent"])) == 2
    whole = log.show(ALL, odd)
    assert (whole.row["detail"], whole.links, whole.in_journal) == (detail, [], True)
    assert log.findings(ALL) == []
    assert log.sql(ALL, "SELECT count(approver), count(*) FROM requests").rows == [[0, 1101]]


def test_one_writer_cannot_touch_anothers_records(log, scribe):
    running = scribe.decision(path="/running")
    log.refresh()
    hostile = Scribe(log.archive)
    hostile.outcome(running, sent=0)
    hostile.decision(id=running, path="/forged")
    assert fresh(log, "path", "outcome") == [("/running", "open")]
    assert log.flaws(ALL)[0].count == 2


def test_a_writer_cannot_rewrite_what_it_has_sent(log, scribe):
    first = scribe.request("lead", sent=5_000_000)
    log.refresh()
    scribe.outcome(first, sent=1)
    again = {"context": 1, "agent": "innocent", "task": None}
    names = (
        "project issuer chain trust sandbox launched_by policy_revision runtime isolation profile"
    )
    scribe.write({"type": "context", "time": 1, **dict.fromkeys(names.split(), ""), **again})
    scribe.request("lead", id=first, sent=2, path="/again")
    assert fresh(log, "agent", "bytes_sent") == [("lead", 5_000_000), ("lead", 2)]
    assert log.show(ALL, first).row["bytes_sent"] == 5_000_000


def test_an_outcome_that_is_read_before_its_decision_finds_it(log, scribe):
    scribe.outcome(f"{scribe.writer}-1", sent=7)
    log.refresh()
    scribe.decision()
    assert fresh(log, "outcome", "bytes_sent") == [("complete", 7)]


def test_replicas_that_catch_up_together_index_each_record_once(replica, monkeypatch):
    monkeypatch.setattr("broker.search.indexer._STEP_RECORDS", 1)
    logs = [replica() for _ in range(3)]
    scribe, ids = Scribe(logs[0].archive), []
    with ThreadPoolExecutor(3) as threads:
        work = []
        for _ in range(8):
            long = scribe.decision()
            with scribe:
                ids += [long, *(scribe.request() for _ in range(20))]
            work += [threads.submit(log.refresh) for log in logs]
            scribe.roll()
            scribe.outcome(long)
        for each in work:
            each.result()
    assert fresh(logs[1], "decision_id", "outcome") == [(each, "complete") for each in ids]


def test_a_half_built_index_gives_no_answer_and_keeps_its_work(log, scribe, monkeypatch):
    monkeypatch.setattr("broker.search.indexer._STEP_RECORDS", 1)
    for _ in range(3):
        scribe.request()
        scribe.roll()
    for _ in range(4):
        with pytest.raises(Behind):
            log.refresh(patience=0)
        with pytest.raises(Behind):
            log.totals(ALL)
    log.refresh(patience=0)
    assert log.totals(ALL)[0]["requests"] == 3
    scribe.request()
    with log.index.writing(None), pytest.raises(Behind):
        log.refresh(patience=0.05)


def test_it_follows_compression_and_pruning(log, scribe):
    scribe.request(path="/old")
    log.refresh()
    scribe.request(path="/old too")
    scribe.roll()
    scribe.request(path="/new")
    log.archive.clock = lambda: time.time() + 100
    tidy(log.archive, keep=None, compress_after=1, by="ops")
    assert fresh(log, "path") == [("/old",), ("/old too",), ("/new",)]
    assert tidy(log.archive, keep=1, compress_after=None, by="ops").pruned == 1
    assert fresh(log, "path") == [("/new",)]
    assert [act["act"] for act in log.acts(ALL).rows] == ["prune"]


def test_an_index_of_another_version_is_built_anew(log, scribe):
    scribe.request()
    log.refresh()
    with log.index.writing(None) as db:
        db.run("UPDATE search_state SET version = 99")
        db.run("UPDATE search_requests SET path = '/misread'")
    assert fresh(log, "path") == [("/",)]


def _overwrite(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(b"\xff" * (file.stat().st_size - offset))


def _run(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute(statement)


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: shutil.rmtree(file.parent),
        lambda file: file.write_bytes(b""),
        lambda file: _overwrite(file, 0),
        lambda file: _overwrite(file, file.stat().st_size * 3 // 4),
        lambda file: _run(file, "DROP TABLE search_requests"),
        lambda file: _run(file, "PRAGMA user_version = 99"),
    ],
)
def test_a_file_that_is_missing_or_damaged_is_built_anew(local, home, harm):
    before = local.totals(ALL, by=["agent"])
    harm(local.index.file)
    assert local.totals(ALL, by=["agent"]) == before
    assert agrees(local, home)


def test_another_log_in_the_same_folder_is_noticed(local, home):
    local.archive.close()
    shutil.rmtree(home / "journal")
    (home / "heads.db").unlink()
    fill(home, 600, seed=1, segment_size=30_000)
    assert agrees(local, home)


def test_compressed_files_are_read_without_the_index_too(local, home):
    before = list(journal_records(home, "decision"))
    assert tidy(local.archive, keep=None, compress_after=1, by="ops").compressed > 1
    assert list(journal_records(home, "decision")) == before
    assert agrees(local, home)


async def test_a_running_sidecar_is_followed_and_never_waits(home):
    async with open_broker(home) as broker:
        recorder = recorder_for(broker, family(home))
        with closing(open_archive(home)) as archive:
            log = open_log(archive, home)
            with log.index.writing(None):
                first = decide(recorder, "/first")
                await broker.flushed()
            assert fresh(log, "path", "outcome") == [("/first", "open")]

            # A write that fails half way is taken back, and the index may have seen it.
            [file] = segment_files(home)
            kept = file.stat().st_size
            taken_back = file.read_bytes().splitlines()[-1].replace(b"/first", b"/never")
            with file.open("ab") as end:
                end.write(seal([taken_back], broker._journal.segment.position)[0])
                end.flush()
                assert len(fresh(log, "path")) == 2
                end.truncate(kept)
            recorder.outcome(first, status=200, bytes_sent=1, bytes_received=2)
            await broker.flushed()
            assert fresh(log, "path", "outcome") == [("/first", "complete")]
