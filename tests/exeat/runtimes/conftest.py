import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.programs import ROOT

ORDINARY_USER = 54321


class Box:
    """A host with a working folder, from which sandboxes are launched as one user."""

    def __init__(self, top, user):
        self.top, self.user = top, user
        self.work, self.home, self.user_home = top / "work", top / "home", top / "user"
        self.started = []
        for folder in (self.work, self.home, self.user_home):
            folder.mkdir()

    def write(self, name, text="", mode=0o644):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path

    def argv(self, command, **job):
        if self.user != os.getuid():
            job["user"] = self.user
            for path in (self.top, *self.top.rglob("*")):
                os.lchown(path, self.user, self.user)
        job["argv"] = ["sh", "-c", command] if isinstance(command, str) else command
        job |= {"home": self.home, "user_home": self.user_home}
        launcher = str(ROOT / "tests/support/launcher.py")
        return [sys.executable, "-B", launcher, json.dumps(job, default=str)]

    def start(self, command, options=None, **job):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = pipes | {"cwd": self.work, "text": True} | (options or {})
        self.started.append(subprocess.Popen(self.argv(command, **job), **options))
        return self.started[-1]

    def run(self, command, options=None, **job):
        process = self.start(command, options, **job)
        output = process.communicate(timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def output(self, command, **job):
        done = self.run(command, **job)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def python(self, source, **job):
        programs = [Path(sys.executable).parent]
        return self.output([sys.executable, "-IS", "-c", source], search_path=programs, **job)

    def succeeding(self, *attempts, **job):
        """Those of the shell commands that work."""
        script = 'for try; do if sh -c "$try" >/dev/null 2>&1; then echo "$try"; fi; done'
        return self.output(["sh", "-c", script, "sh", *attempts], **job).splitlines()


def _box(user):
    # Not tmp_path, which only the user of the tests can enter.
    box = Box(Path(tempfile.mkdtemp(prefix="exeat-")).resolve(), user)
    yield box
    for process in box.started:
        with process:
            process.kill()
    shutil.rmtree(box.top)


@pytest.fixture(params=["root", "user"] if os.getuid() == 0 else ["user"])
def box(request):
    yield from _box(0 if request.param == "root" else os.getuid() or ORDINARY_USER)


@pytest.fixture
def own_box():
    """For what doesn't depend on who launches."""
    yield from _box(os.getuid())
