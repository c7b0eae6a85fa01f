import pytest

from bench import querying
from bench.errors import BenchError
from bench.journals import fill
from broker.audit import journal_records
from exeat.cli import main


def test_a_generated_journal_verifies(tmp_path, monkeypatch):
    count = fill(tmp_path, 2000, segment_size=100_000)
    kinds = ("segment", "context", "decision", "outcome")
    assert 2000 <= count == len(list(journal_records(tmp_path, *kinds))) <= 2002
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path))
    assert main(["audit", "verify"]) == 0


@pytest.mark.slow
def test_the_answers_are_compared(tmp_path, monkeypatch):
    *right, last = querying.questions(0)
    wrong = last._replace(sql=f"{last.sql} OFFSET 1")
    monkeypatch.setattr(querying, "RUNS", 1)
    monkeypatch.setattr(querying, "questions", lambda since: [right[0], wrong])
    lines = []
    with pytest.raises(BenchError, match="rows differ"):
        lines.extend(querying.measure(tmp_path, fill(tmp_path / "state", 10_000), 0))
    assert lines[0].startswith("10,00")
    assert right[0].label in lines[-1]
