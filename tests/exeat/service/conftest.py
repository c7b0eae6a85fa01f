import contextlib
import io
import json
from typing import NamedTuple

import pytest

from exeat.cli import main
from tests.support.fleet import TWO_TEAMS, InProcess


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def fleet(tmp_path):
    with InProcess(tmp_path / "fleet", TWO_TEAMS) as fleet:
        yield fleet


@pytest.fixture
def exeat(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder and with a state of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "own-state"))

    def run(words, *options, env=None):
        with (
            monkeypatch.context() as patch,
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            for name, value in (env or {}).items():
                patch.setenv(name, str(value))
            code = main([*words.split(), *map(str, options)])
        return Ran(code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def acts():
    def of(fleet, kind):
        archive = fleet.service.archive
        lines = (line for entry in archive.segments() for line in archive.lines(entry))
        return [record for record in map(json.loads, lines) if record["type"] == kind]

    return of
