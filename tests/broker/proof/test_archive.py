import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from broker.proof.archive import open_archive
from broker.proof.retention import tidy
from broker.verify import verify, verify_archive
from exeat.service.keys import rotate
from policies.errors import ExeatError
from tests.support.archives import Pen, kinds, paths, stored
from tests.support.brokers import decide, family, open_broker, recorder_for, until


def changed(archive, cursor):
    entries, cursor = archive.changes(cursor)
    return [entry.number for entry in entries], cursor


def test_replicas_record_acts_in_one_chain(archive, home, postgres, clock):
    with closing(open_archive(home, postgres, clock)) as other, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: (archive, other)[n % 2].record("revoke", {"n": n}), range(40)))
    report = verify_archive(archive)
    assert (report.problems, report.notes, report.segments, report.records) == ([], [], 1, 41)
    assert sorted(record["n"] for record in stored(archive, "revoke")) == list(range(40))


def test_members_cannot_change_what_an_act_is(archive, clock):
    archive.record("bind", {"type": "prune", "time": 0})
    assert [(each["type"], each["time"]) for each in stored(archive)[1:]] == [("bind", clock.now)]


def test_an_act_too_large_to_read_back_is_refused(archive):
    with pytest.raises(ExeatError, match="over 4,194,304 bytes"):
        archive.record("push", {"text": "x" * 2**22})
    assert archive.shelf.count() == 0


def test_acts_roll_by_age_and_size(archive, clock, monkeypatch):
    archive.record("one", {})
    clock.now += 86_400
    archive.record("two", {})
    monkeypatch.setattr("broker.proof.archive.SEGMENT_SIZE", 10)
    archive.record("three", {})
    assert [entry.state for entry in archive.segments()] == ["closed", "closed", "open"]
    assert verify_archive(archive).ok


def test_a_failed_transaction_leaves_nothing(archive):
    archive.record("kept", {})
    with pytest.raises(ZeroDivisionError), archive.recording("undone", [{}]):
        raise ZeroDivisionError
    assert (len(stored(archive)), verify_archive(archive).records) == (2, 2)
    archive.record("next", {})
    assert [record["type"] for record in stored(archive)] == ["segment", "kept", "next"]
    assert verify_archive(archive).ok


def test_a_forged_head_is_not_built_on(archive, meddler):
    archive.record("one", {})
    meddler.set_head(1, archive.segment(1).token[:-8] + "A" * 8)
    archive.record("two", {})
    report = verify_archive(archive)
    assert (kinds(report.problems), report.records) == ([("bad_head", None)], 2)


def test_a_cursor_gives_only_what_changed(archive):
    pens = [Pen(archive).requests("/a") for _ in range(3)]
    for pen in pens:
        pen.ship()
    numbers, cursor = changed(archive, 0)
    assert numbers == [1, 2, 3]
    assert changed(archive, cursor)[0] == []
    pens[1].requests("/b", number=2).ship("rolled")
    assert changed(archive, cursor)[0] == [2, 4]
    assert changed(archive, cursor + 10**9)[0] == [1, 2, 3, 4]  # as after restoring a backup


@pytest.mark.slow
@pytest.mark.parametrize("postgres", ["postgres"], indirect=True)
def test_a_cursor_does_not_pass_a_transaction_that_commits_late(archive):
    pen = Pen(archive)
    archive.record("first", {})
    pen.ship()
    with archive.recording("late", [{}]):
        pen.requests("/a").ship()
        _, cursor = changed(archive, 0)
    assert 1 in changed(archive, cursor)[0]


@pytest.mark.parametrize("compressed", [False, True])
def test_lines_come_from_any_offset(archive, compressed):
    pen = Pen(archive)
    for _ in range(3):
        pen.requests(*(f"/{n}" + "x" * 3000 for n in range(400))).ship()
    pen.ship("closed")
    if compressed:
        assert tidy(archive, keep=None, compress_after=0, by="ops").saved > 3_000_000
    entry = archive.segment(1)
    for start in (0, 5000, 2_500_000, len(pen.data) - 1):
        offset = start and pen.data.index(b"\n", start) + 1
        assert b"".join(archive.lines(entry, offset)) == pen.data[offset:]
    assert verify_archive(archive).ok


def test_what_an_old_key_signed_still_verifies_and_grows(archive, home):
    pen = Pen(archive).requests("/a")
    pen.ship()
    old = archive.keys.public()
    rotate(home / "keys", "journal")
    Pen(archive).ship("closed")
    assert verify_archive(archive).ok
    pen.requests("/b", number=2).ship("closed")
    assert archive.keys.public()[0] not in old
    for path in (home / "keys").glob("*.pub"):
        path.unlink()
    assert (verify_archive(archive).ok, paths(archive)) == (True, ["/a", "/b"])


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda data: data.replace(b'"/b"', b'"/x"'), ("edited", 5)),
        (lambda data: b"".join(data.splitlines(keepends=True)[:3]), ("cut", 4)),
    ],
)
@pytest.mark.parametrize("end", [None, "closed"])
def test_the_first_bad_record_is_named(archive, meddler, change, found, end):
    Pen(archive).requests("/a", "/b").ship(end)
    meddler.change(1, change)
    assert kinds(verify_archive(archive).problems) == [found]


def test_a_removed_head_shows(archive, meddler):
    for _ in range(2):
        Pen(archive).ship("closed")
    meddler.remove_head(2)
    assert sorted(each.kind for each in verify_archive(archive).problems) == [
        "missing",
        "unregistered",
    ]


async def test_local_writers_share_the_files_and_leave_shipped_journals_open(home):
    with closing(open_archive(home)) as archive:
        pen = Pen(archive).requests("/shipped")
        pen.ship()
        async with open_broker(home) as broker:
            _, cursor = changed(archive, 0)
            decide(recorder_for(broker, family(home)), "/local")
            await broker.flushed()
            assert (changed(archive, cursor)[0], paths(archive)) == ([2], ["/shipped", "/local"])
        assert [entry.state for entry in archive.segments()] == ["open", "closed"]
        assert changed(archive, cursor)[0] == [2]
    assert verify(home).ok
    with closing(sqlite3.connect(home / "heads.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


async def test_a_local_segment_rolls_after_a_day_unless_it_is_empty(home, clock):
    with closing(open_archive(home)) as archive:
        async with open_broker(home, clock=clock) as broker:
            decide(recorder_for(broker, family(home)))
            await broker.flushed()
            clock.now += 86_400
            await until(lambda: archive.segment(1).state == "closed")
            clock.now += 86_400
            await broker._journal.checkpoint()
        assert archive.shelf.count() == 2
