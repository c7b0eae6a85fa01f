"""exeat itself, run as a user runs it, and the check that its journal missed nothing."""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import orjson

from bench.chain import AGENTS, Setup, configuration
from bench.errors import BenchError
from bench.origin import Origin, new_token
from bench.processes import ROOT, Process, output_of
from bench.routes import Route


class Project:
    """A configuration, with a state folder of its own."""

    def __init__(self, folder: Path, origin: Origin, setup: Setup) -> None:
        self._folder, self._origin, self._setup = folder, origin, setup
        (folder / "exeat.yaml").write_text(json.dumps(configuration(origin, setup), indent=1))
        for name in ("work", "user"):
            (folder / name).mkdir()
        self.journal = Journal(folder / "state/journal")
        self._env = {
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder / "user"),
            "EXEAT_HOME": str(folder / "state"),
            **{f"REAL_{n}": new_token() if n else origin.token for n in range(setup.secrets)},
        }

    def compile_policy(self) -> None:
        """Only the first command in a state folder compiles the policy; the rest load it."""
        output_of(self._command("check", "GET", self._origin.url("issues/1")), self._env)

    def seconds_to_run(self, *command: str) -> float:
        began = time.perf_counter()
        output_of(self._command("run", "--", *command), self._env, self._folder / "work")
        return time.perf_counter() - began

    def serve(self) -> Route:
        file, setup = self._folder / "agent.env", self._setup
        options = ("--env-file", str(file), "--engine", setup.engine, "--drain", "1s")
        process = Process(self._command("serve", *options), self._folder, file.exists, self._env)
        env = dict(line.partition("=")[::2] for line in file.read_text().splitlines())
        # The bundle starts with exeat's CA. curl parses its file for each connection, so it gets
        # that one certificate, as it does for the others.
        ca_file, end = self._folder / "ca.pem", "-----END CERTIFICATE-----\n"
        ca_file.write_text(Path(env["SSL_CERT_FILE"]).read_text().partition(end)[0] + end)
        slow = setup.http2 or setup.engine == "mitmproxy"
        return Route("exeat", env["HTTPS_PROXY"], ca_file, env["TOKEN_0"], process, slow)

    def _command(self, word: str, *rest: str) -> list[str]:
        config = str(self._folder / "exeat.yaml")
        return [sys.executable, "-m", "exeat", word, "-c", config, "--agent", AGENTS[-1], *rest]


class Journal:
    """Follows the stored format of docs/audit.md, so that each run is checked as it ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: Counter[Path] = Counter()

    def expect(self, wanted: Counter[str], seconds: float = 10) -> None:
        """Fail unless the records since the last call are just these."""
        found, deadline = self._new(), time.monotonic() + seconds
        while wanted - found and time.monotonic() < deadline:
            time.sleep(0.02)  # an outcome is written after its client has the reply
            found += self._new()
        if found != wanted:
            raise BenchError(f"the audit log has {dict(found)}, and should have {dict(+wanted)}")

    def _new(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                lines = file.read().split(b"\n")[:-1]  # the last may be half written
            self._offsets[path] += sum(len(line) + 1 for line in lines)
            for record in map(orjson.loads, lines):
                if record["type"] == "decision":
                    found["refused" if record.get("code") else "allowed"] += 1
                    found["swapped"] += bool(record.get("secrets"))
                elif record["type"] == "outcome":
                    found["ended"] += 1
                    found["scrubbed"] += bool(record.get("scrubbed"))
        return +found
