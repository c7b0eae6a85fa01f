"""What the demo runs on: three sites, a configuration, a state folder, and real agents."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from broker.audit import audit_rows
from exeat.demo.site import Site
from policies.errors import ExeatError
from sidecar.authority import Authority

PATIENCE = 60  # seconds, for a process to start or end

CONFIG = """\
version: 1
project: demo
secrets:
  github: {source: "env:REAL_TOKEN", env: GITHUB_TOKEN, hosts: ["API"]}
  model: {source: "env:REAL_KEY", env: MODEL_KEY, hosts: ["MODEL_SITE"]}
agents:
  lead:
    allow:
      - {host: "API", addresses: [127.0.0.1], paths: [/repos/**]}
    secrets: [github]
    budget: {bytes: 5MB, per: total}
  reviewer:
    parent: lead
    allow:
      - {host: "API", addresses: [127.0.0.1], methods: [GET], paths: [/repos/**, /billing]}
    secrets: [github]
    budget: {bytes: 1MB, per: total}
  triage:
    allow:
      - {host: "API", addresses: [127.0.0.1], paths: [/repos/**]}
      - {host: "MODEL_SITE", addresses: [127.0.0.1]}
    deny:
      - {host: "API", paths: [/repos/payroll/**]}
    ask:
      - {host: "API", methods: [DELETE]}
    secrets: [github, model]
    budget: {bytes: 10MB, per: total}
upstream:
  ca_file: sites.pem
  hosts: {api.example.test: 127.0.0.1, model.example.test: 127.0.0.1, paste.example.test: 127.0.0.1}
"""


class Stage:
    """Everything is kept under `folder`, and `cleanup` ends all that is started."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.cleanup = cleanup
        self.home = folder / "state"
        self.workspace = folder / "app"
        self.token = f"ghp_{secrets.token_hex(18)}"
        authority = Authority.open(folder / "sites")
        self.api = self._site("api.example.test", authority)
        self.paste = self._site("paste.example.test", authority)
        self.model = self._site("model.example.test", authority)
        self.workspace.mkdir()
        (self.workspace / "sites.pem").write_bytes(authority.certificate_pem)
        config = CONFIG.replace("API", self.api.authority).replace(
            "MODEL_SITE", self.model.authority
        )
        (self.workspace / "exeat.yaml").write_text(config)

    def start(self, command: list[str], log: Path, **variables: str) -> subprocess.Popen[str]:
        with log.open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, *command],
                cwd=self.workspace,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # Ctrl-C is for the demo, which then tidies up
            )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def exeat(self, words: list[str], log: Path) -> subprocess.Popen[str]:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
        ours = {"EXEAT_HOME": str(self.home), "REAL_TOKEN": self.token, "PATH": path}
        ours["REAL_KEY"] = f"sk-{secrets.token_hex(20)}"
        return self.start(["-m", "exeat", *words], log, **(dict(os.environ) | ours))

    def _site(self, host: str, authority: Authority) -> Site:
        def count_recorded() -> int:
            return sum(row.decision == "allow" for row in audit_rows(self.home))

        site = self.cleanup.enter_context(
            Site(host, authority.server_context(host), count_recorded)
        )
        self.cleanup.callback(site.shutdown)
        return site


class Agent:
    """The program in `agent.py`, under `exeat run`, or beside `exeat serve` where that fails."""

    def __init__(self, stage: Stage, name: str) -> None:
        self.name = name
        self.heard: list[str] = []
        """All that it has seen: its environment, and each reply."""
        self.no_sandbox = ""
        """Why it has none."""
        self._stage = stage
        self._log = stage.folder / f"{name}.log"
        self._program = ["-I", "-c", files("exeat.demo").joinpath("agent.py").read_text()]
        command = ["run", "--agent", name, "--", sys.executable, *self._program]
        self._sidecar = self._process = stage.exeat(command, self._log)

    def wait_until_ready(self) -> dict[str, str]:
        """Its environment."""
        try:
            return self._listen()
        except ExeatError:
            self.no_sandbox = self._complaint()
        env_file = self._log.with_suffix(".env")
        command = ["serve", "--agent", self.name, "--env-file", str(env_file)]
        self._sidecar = self._stage.exeat(command, self._log)
        deadline = time.monotonic() + PATIENCE
        while not env_file.exists():
            if self._sidecar.poll() is not None or time.monotonic() > deadline:
                raise ExeatError(f"the demo's sidecar did not start: {self._complaint()}")
            time.sleep(0.02)
        variables = dict(line.split("=", 1) for line in env_file.read_text().splitlines())
        self._process = self._stage.start(self._program, env_file.with_suffix(".err"), **variables)
        return self._listen()

    def order(self, *words: object) -> dict[str, Any]:
        with suppress(BrokenPipeError):  # `_listen` will say why
            print(json.dumps(words), file=self._process.stdin, flush=True)
        return self._listen()

    def finish(self) -> None:
        """Once this returns, its bytes are settled and its journal is sealed."""
        self._process.communicate(timeout=PATIENCE)
        if self._sidecar is not self._process:
            self._sidecar.terminate()
            self._sidecar.wait(PATIENCE)

    def _listen(self) -> dict[str, Any]:
        if not (line := self._process.stdout and self._process.stdout.readline()):
            raise ExeatError(f"the demo's agent {self.name} ended early: {self._complaint()}")
        self.heard.append(line)
        return dict(json.loads(line))

    def _complaint(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()
        told = (line.removeprefix("exeat:").strip() for line in lines if " warning: " not in line)
        return "; ".join(told) or "it gave no reason"
