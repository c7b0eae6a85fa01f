import pytest

from broker.proof.report import Report
from broker.proof.retention import tidy
from broker.search import comparison
from tests.support.scribe import Scribe

EDITS = [
    "UPDATE search_requests SET host = 'other.test' WHERE path = '/a'",
    "UPDATE search_requests SET sent = 1 WHERE path = '/slow'",
    "UPDATE search_requests SET outcome = 'refused' WHERE path = '/running'",
    "UPDATE search_requests SET context = (SELECT max(seq) FROM search_contexts) WHERE path = '/a'",
    "UPDATE search_contexts SET launched_by = 'somebody'",
    "UPDATE search_acts SET actor = 'somebody'",
    "UPDATE search_segments SET size = size + 1 WHERE number = 1",
    "DELETE FROM search_requests WHERE path = '/a'",
    "DELETE FROM search_acts",
    "INSERT INTO search_requests (seq, context, outcome) VALUES (999, 998, 'complete')",
    "INSERT INTO search_acts (seq, segment, act) VALUES (999, 77, 'approve')",
]


@pytest.fixture
def filled(log, scribe):
    scribe.request(path="/a")
    slow = scribe.decision(path="/slow")
    log.refresh()
    scribe.roll()
    scribe.outcome(slow)
    scribe.request("other", path="/\0é")
    scribe.decision(path="/running")
    log.archive.record("revoke", {"by": "ops"})
    log.refresh()
    return log


def problems(log):
    comparison.compare(log, report := Report())
    return {problem.kind for problem in report.problems}


def test_each_edit_of_the_index_is_found(filled):
    for edit in EDITS:
        assert problems(filled) == set()
        with filled.index.writing(None) as db:
            db.run(edit)
        assert problems(filled) == {"bad_index"}, edit
        filled.discard()


def test_a_segment_that_was_taken_out_whole_is_found(filled):
    with filled.index.writing(None) as db:
        db.run("DELETE FROM search_requests WHERE path IN ('/a', '/slow')")
        db.run("DELETE FROM search_contexts WHERE segment = 1")
        db.run("DELETE FROM search_segments WHERE number = 1")
    mended = not problems(filled)  # PostgreSQL may offer a recent segment again
    assert mended == bool(filled.read(lambda db: db.run(comparison._ROWS["requests"], (1,))))


def test_writing_and_pruning_meanwhile_are_no_problem(filled, scribe, monkeypatch):
    read = filled.read

    def read_and_go_on(work):
        answer = read(work)
        scribe.request()
        Scribe(filled.archive).request()
        assert tidy(filled.archive, keep=0, compress_after=0, by="ops").pruned
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(filled, "read", read_and_go_on)
        assert problems(filled) == set()
    assert problems(filled) == set()
