"""A project whose manager of sandboxes is a real process, started on demand and then stopped.

with Managed(tmp_path, {"agents": {...}}) as project:
    project.exeat("sandbox create", "--name", "app")
    project.sandbox("app").exec("true")
"""

import io
import json
import os
import signal
import subprocess
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import exeat
from exeat.cli import main
from exeat.sandboxes.client.local import Local, manager_pid
from tests.support.serve import Project


class Managed(Project):
    """While it is entered, this process has the project's environment, as a harness would."""

    def __enter__(self):
        self._stack = ExitStack()
        self._stack.enter_context(mock.patch.dict(os.environ, self.env))
        self.local = Local.of(self.file, self.home)
        self._stack.callback(self.local.stop)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def sandbox(self, name=None, **options):
        return exeat.Sandbox(name, config=self.file, **options)

    def names(self):
        return [info.name for info in exeat.Sandbox.list(config=self.file)]

    def out(self, words, *options):
        """In this process, which saves an interpreter's start."""
        with redirect_stdout(io.StringIO()) as said:
            assert main([*words.split(), "-c", str(self.file), *map(str, options)]) == 0
        return said.getvalue().strip()

    def popen(self, words, *options, **streams):
        return subprocess.Popen(self.command(words, *options), env=self.env, **streams)

    def kill_manager(self):
        with self.local.try_dial() as connection:
            os.kill(manager_pid(connection), signal.SIGKILL)

    def acts(self, act):
        files = sorted(self.home.rglob("*.jsonl"))
        lines = (json.loads(line) for file in files for line in file.read_text().splitlines())
        return [record for line in lines if (record := line.get("record", line)).get("act") == act]
