import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from broker.audit import audit_rows, segment_files
from broker.records import Position, seal
from broker.segments import Segments
from broker.verify import verify
from broker.writers import Writer
from policies.errors import ExeatError
from tests.support.brokers import Clock, decide, family, open_broker, recorder_for, until


@pytest.fixture
async def segment(home):
    """The second of two closed segments. Each has a header, a context and four decisions."""
    for _ in range(2):
        async with open_broker(home) as broker:
            recorder = recorder_for(broker, family(home))
            for name in "abcd":
                decide(recorder, f"/{name}")
    return segment_files(home)[1]


@pytest.fixture
def crashed(home):
    """A dead writer's segment: a signed header, and two records that no head covers."""
    with closing(Writer(home)) as writer, closing(Segments(home, writer.id, Clock())) as segments:
        segments.start().append([b'{"type":"one"}', b'{"type":"two"}'])
    return segment_files(home)[0]


def rewrite(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def rehashed(lines):
    bodies = [re.sub(rb',"hash":"\w+"}\n', b"}", line) for line in lines]
    return [seal(bodies, Position())[0]]


def kinds(findings):
    return [(finding.kind, finding.record) for finding in findings]


def in_register(home, statement):
    with closing(sqlite3.connect(home / "heads.db")) as db, db:
        db.execute(statement)


def test_a_whole_log(home, segment):
    report = verify(home)
    assert (report.ok, report.segments, report.records, report.notes) == (True, 2, 12, [])


def test_no_log_yet(home):
    assert (verify(home).ok, list(audit_rows(home)), home.exists()) == (True, [], False)


CHANGES = {
    "edited": (lambda ls: [line.replace(b'"/b"', b'"/x"') for line in ls], "edited", 4),
    "last edited": (lambda ls: [line.replace(b'"/d"', b'"/x"') for line in ls], "edited", 6),
    "removed": (lambda ls: ls[:2] + ls[3:], "edited", 3),
    "front removed": (lambda ls: ls[1:], "edited", 1),
    "reordered": (lambda ls: [*ls[:2], ls[3], ls[2], *ls[4:]], "edited", 3),
    "repeated": (lambda ls: [*ls, ls[-1]], "edited", 7),
    "tail cut": (lambda ls: ls[:-2], "cut", 5),
    "cut inside a line": (lambda ls: [*ls[:-1], ls[-1][:-1]], "cut", 6),
    "emptied": (lambda ls: [], "cut", 1),
    "half a line added": (lambda ls: [*ls, b'{"type"'], "appended", 7),
    "added and rehashed": (lambda ls: rehashed([*ls, ls[-1]]), "appended", 7),
    "edited and rehashed": (
        lambda ls: rehashed(line.replace(b'"/b"', b'"/x"') for line in ls),
        "rewritten",
        None,
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_the_first_bad_record_is_named(home, segment, case):
    change, kind, record = CHANGES[case]
    rewrite(segment, change)
    [problem] = verify(home).problems
    assert (problem.kind, problem.segment, problem.record) == (kind, segment.name, record)


def test_a_missing_segment_shows_even_when_its_head_goes_too(home, segment):
    segment.unlink()
    assert kinds(verify(home).problems) == [("missing", None)]
    in_register(home, "DELETE FROM heads WHERE number = 2")
    assert list(map(str, verify(home).problems)) == ["segment 2: removed from the register"]


def test_unregistered_segments(home, segment):
    shutil.copy(segment, segment.with_name("00000003-abc.jsonl"))
    assert kinds(verify(home).problems) == [("unregistered", None)]
    (home / "heads.db").unlink()
    assert kinds(verify(home).problems) == [("unregistered", None)] * 3


@pytest.mark.parametrize("token", ["token || 'x'", "(SELECT token FROM heads WHERE number = 1)"])
def test_a_forged_or_borrowed_head(home, segment, token):
    in_register(home, f"UPDATE heads SET token = {token} WHERE number = 2")
    assert ("bad_head", None) in kinds(verify(home).problems)


def test_a_lost_key_is_reported_and_not_replaced(home, segment):
    (home / "keys" / "journal.pem").unlink()
    assert verify(home).problems[0].kind == "bad_head"
    assert not (home / "keys" / "journal.pem").exists()


@pytest.mark.parametrize("tail", [b'{"type":"dec', b'\0\0\0"}\n'])
def test_a_torn_line_after_a_crash_is_not_tampering(home, crashed, tail):
    rewrite(crashed, lambda lines: [*lines, tail])
    report = verify(home)
    assert (report.problems, kinds(report.notes)) == ([], [("torn", 4)])
    assert list(audit_rows(home)) == []


def test_an_edit_past_the_last_head_is_still_an_edit(home, crashed):
    rewrite(crashed, lambda lines: [line.replace(b"two", b"too") for line in lines])
    assert kinds(verify(home).problems) == [("edited", 3)]


async def test_the_next_writer_seals_what_a_crash_left(home, crashed):
    async with open_broker(home):
        assert kinds(verify(home).notes) == [("crashed", None)]
    rewrite(crashed, lambda lines: lines[:-1])
    assert kinds(verify(home).problems) == [("cut", 3)]


async def test_a_running_writers_records_are_soon_signed(home):
    async with open_broker(home) as broker:
        decide(recorder_for(broker, family(home)))
        await broker.flushed()
        assert (verify(home).ok, verify(home).notes) == (True, [])
        rewrite(segment_files(home)[0], lambda lines: lines[:-1])
        await until(lambda: kinds(verify(home).problems) == [("cut", 3)])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b'"v":1', b'"v":2', "upgrade exeat"),
        (b'"/b"', b"oops", "record 4 of .* is damaged"),
        (b'"time":', b'"time":"x","was":', "is damaged"),
    ],
)
def test_rows_that_cannot_be_read_are_an_error_and_not_skipped(home, segment, old, new, words):
    rewrite(segment, lambda lines: [line.replace(old, new) for line in lines])
    with pytest.raises(ExeatError, match=words):
        list(audit_rows(home))
