"""A policy author's folder, and the commands that they run in it."""

import json
from textwrap import dedent

import pytest

from exeat.cli import main
from tests.support.programs import PATH


class Author:
    def __init__(self, folder, capsys):
        self.folder = folder
        self.home = folder / "state"
        self._capsys = capsys

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(dedent(text).lstrip("\n"))

    def exeat(self, *words, exits=0):
        """What it printed, on either stream."""
        code = main([str(word) for word in words])
        self.out, err = self._capsys.readouterr()
        assert code == exits, self.out + err
        return self.out + err

    def rows(self, *words, exits=0):
        self.exeat(*words, "--format", "jsonl", exits=exits)
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def author(tmp_path, monkeypatch, capsys):
    author = Author(tmp_path, capsys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(author.home))
    monkeypatch.setenv("PATH", PATH)
    return author
