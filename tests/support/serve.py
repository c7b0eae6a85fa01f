"""The real `exeat` command, in a folder and a state of its own.

project = Project(tmp_path, {"agents": {"lead": {"allow": [...]}}}, env={"TOKEN": "real"})
with project.serve("lead") as served:
    subprocess.run(["curl", url], env=served.environ)
    assert project.row(path="/repos").decision == "allow"
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from broker.audit import audit_rows
from policies.builtin import WASM
from policies.wasm import compile_module
from tests.support.programs import PATH, ROOT, wait_until

EXEAT = (sys.executable, "-m", "exeat")


@cache
def _compiled():
    with tempfile.TemporaryDirectory() as folder:
        compile_module(WASM.read_bytes(), Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def warm(home):
    """Give a state folder the policy's machine code, which takes longer to make than most tests."""
    for folder in (home, home / "cache"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, code in _compiled().items():
        (home / "cache" / name).write_bytes(code)


class Project:
    """`config` is the content of exeat.yaml, as a dict or as text."""

    def __init__(self, folder, config, env=None):
        self.folder = Path(folder)
        self.work = self.folder / "work"  # where commands start; a sandbox may write here
        self.home = self.folder / "state"
        self.file = self.folder / "config/exeat.yaml"
        for path in (self.work, self.file.parent, self.folder / "user"):
            path.mkdir(parents=True, exist_ok=True)
        self.env = {
            "PATH": PATH,
            "PYTHONPATH": str(ROOT),
            "HOME": str(self.folder / "user"),
            "EXEAT_HOME": str(self.home),
            **(env or {}),
        }
        self.write(config)
        warm(self.home)

    def write(self, config):
        self.config = config
        if not isinstance(config, str):
            self.name = config.get("project", "test")
            config = json.dumps({"version": 1, "project": "test", **config}, indent=1, default=str)
        draft = self.file.with_suffix(".draft")
        draft.write_text(config)
        os.replace(draft, self.file)

    def command(self, words, *options):
        return [*EXEAT, *words.split(), "-c", str(self.file), *map(str, options)]

    def exeat(self, words, *options):
        """Run a command to its end, as in `project.exeat("audit verify")`."""
        return subprocess.run(
            self.command(words, *options),
            cwd=self.work,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def serve(self, agent, *options):
        return Served(self, agent, *options)

    def rows(self, **wanted):
        """The audit rows so far that have these values."""
        return [
            row
            for row in audit_rows(self.home)
            if all(getattr(row, key) == value for key, value in wanted.items())
        ]

    def row(self, **wanted):
        """The latest such row, once there is one and its request has ended."""

        def settled():
            rows = self.rows(**wanted)
            return rows and rows[-1].outcome != "open" and rows[-1]

        return wait_until(settled, f"an audit row with {wanted}")


class Running:
    """An `exeat` process. What it prints is in `log`."""

    def __init__(self, project, command, stdin=subprocess.DEVNULL):
        self.project = project
        self.folder = Path(tempfile.mkdtemp(dir=project.folder, prefix="process-"))
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=project.work, env=project.env, stdin=stdin, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def wait_for(self, condition, what):
        def alive_and_true():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(alive_and_true, what, seconds=60)

    def stop(self):
        """Returns the exit code."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()


class Served(Running):
    """`exeat serve`, ready. `env` is its env file, and `proxy` the address it listens on."""

    def __init__(self, project, agent, *options):
        self.env_file = Path(tempfile.mkdtemp(dir=project.folder, prefix="env-")) / "agent.env"
        options = ("--agent", agent, "--env-file", self.env_file, "--drain", "0", *options)
        super().__init__(project, project.command("serve", *options))
        try:
            self.wait_for(self.env_file.exists, "exeat serve to be ready")
        except BaseException:
            self.process.kill()
            raise
        self.env = dict(line.split("=", 1) for line in self.env_file.read_text().splitlines())
        url = urlsplit(self.env["HTTPS_PROXY"])
        self.proxy, self.password = (url.hostname, url.port), url.password

    @property
    def environ(self):
        """For a client program."""
        return {"PATH": PATH, "HOME": str(self.project.work), **self.env}

    @property
    def admin(self):
        """The address that `--admin 127.0.0.1:0` took."""
        return "127.0.0.1", int(re.search(r"metrics on 127\.0\.0\.1:(\d+)", self.log)[1])

    def reload(self, config):
        """Save `config`, send SIGHUP and return the line that says how the reload went."""
        seen = len(self.log)
        self.project.write(config)
        self.process.send_signal(signal.SIGHUP)
        verdict = re.compile(r"reload(ed| failed).*\n")
        return self.wait_for(lambda: verdict.search(self.log, seen), "the reload")[0]
