"""Run the services of `compose.yaml` from local programs, on free ports of loopback.

All that they keep is in a temporary folder, which goes when this is stopped.
"""

import os
import pwd
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml
from setup import ROOT, TOOLS, conda_install

PROGRAMS = {"vault": "vault", "redis-server": "redis-server", "postgres": "postgresql"}
PORTS = ("3128", "5432", "6379", "8200", "8443", "8444", "9090", "9443")
PATIENCE = 180  # seconds, for each service to start

WELCOME = """
The fleet is up, until you press Ctrl-C. Then all that it keeps is removed.

  Brokers   https://127.0.0.1:8443 and https://127.0.0.1:8444
  Gateway   https://127.0.0.1:3128
  Console   https://127.0.0.1:8443/ in a browser, with the token in /run/exeat/desk/admin.token
            Its certificate is from /run/exeat/desk/ca.pem
  Vault     http://127.0.0.1:8200, with the token in /run/exeat/vault/root.token
  Agents    /etc/exeat/broker.yaml, which you can edit as it runs
  Logs      /run/exeat/logs

In another terminal, sign in and run a first sandbox:

  . /run/exeat/desk/env
  exeat login --with-token < "$DESK/admin.token"
  exeat run --agent builder -- sh -c \\
    "curl -sS -H \\"Authorization: Bearer \\$SAMPLE_TOKEN\\" $API/whoami"

docs/fleet-tour.md goes on from there.
"""


class Failed(Exception):
    pass


class Fleet:
    def __init__(self, folder: Path, programs: Path, stack: ExitStack) -> None:
        self._folder, self._programs, self._stack = folder, programs, stack
        self._ports = dict(zip(PORTS, _free_ports(len(PORTS)), strict=True))
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        for name in ("logs", "config", "desk"):
            (folder / name).mkdir()
        for file in (ROOT / "deploy").glob("*.yaml"):
            (folder / "config" / file.name).write_text(self.local(file.read_text()))
        for file in (ROOT / "deploy").glob("*.py"):
            shutil.copy(file, folder / "config")
        desk = {
            "DESK": "/run/exeat/desk",
            "API": "https://api.example.test:9443",
            "EXEAT_BROKER": "https://127.0.0.1:8443",
            "EXEAT_BROKER_CA": "/run/exeat/desk/ca.pem",
            "EXEAT_HOME": "/run/exeat/state",
        }
        lines = [f"export {name}={shlex.quote(self.local(text))}" for name, text in desk.items()]
        lines.append(f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"')
        (folder / "desk/env").write_text("\n".join(lines) + "\n")

    def local(self, text: str, published: dict[str, str] | None = None) -> str:
        """A container's addresses and paths, as they are here."""

        def port(match: re.Match[str]) -> str:
            return str(self._ports[(published or {}).get(match[0], match[0])])

        text = re.sub(r"0\.0\.0\.0|\b(vault|redis|postgres|broker)(?=:[0-9])", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", port, text).replace("$$", "$")
        return text.replace("/etc/exeat", "/run/exeat/config").replace(
            "/run/exeat", str(self._folder)
        )

    def start(self, name: str, service: dict[str, Any], is_step: bool) -> None:
        """Returns once it is healthy; or if it is a step, done."""
        published = {it.split(":")[2]: it.split(":")[1] for it in service.get("ports", ())}
        entrypoint = service.get("entrypoint", ["exeat"] if "build" in service else [])
        command = [self.local(word, published) for word in entrypoint + service.get("command", [])]
        (home := self._folder / "homes" / name).mkdir(0o700, parents=True)
        # Nothing of the user's, such as a VAULT_TOKEN or a proxy, reaches a service.
        path = os.pathsep.join((str(Path(sys.executable).parent), str(self._programs), os.defpath))
        env = {key: self.local(value) for key, value in service.get("environment", {}).items()}
        env |= {"PATH": path, "HOME": str(home), "EXEAT_HOME": str(home / "state"), "LC_ALL": "C"}
        with self._log(name).open("wb") as log:
            how: dict[str, Any] = {"env": env, "cwd": home, "stdin": subprocess.DEVNULL}
            # Its own session, so that Ctrl-C does not end a store before those who need it.
            how |= {"stdout": log, "stderr": log, "start_new_session": True}
            if name == "postgres":
                command += self._make_database(how)
            process = subprocess.Popen(command, **how)
        self._stack.callback(_stop, process)
        self._running[name] = process
        probe = [self.local(w, published) for w in service.get("healthcheck", {}).get("test", ())]
        deadline = time.monotonic() + PATIENCE
        while process.poll() != 0 if is_step else probe and not _passes(probe[1:], path):
            self.check(but=name if is_step and not process.returncode else "")
            if time.monotonic() > deadline:
                raise self._failure(name, "did not start")
            time.sleep(0.2)
        if is_step:
            del self._running[name]

    def check(self, but: str = "") -> None:
        for name, process in self._running.items():
            if name != but and process.poll() is not None:
                raise self._failure(name, f"ended with {process.returncode}")

    def report_ended(self) -> None:
        """The rest go on, so that one can see what a fleet does without it."""
        for name in [name for name, it in self._running.items() if it.poll() is not None]:
            print(f"{name} has ended: see {self._log(name)}", flush=True)
            del self._running[name]

    def _make_database(self, how: dict[str, Any]) -> list[str]:
        """What the official image does first. Returns the server's further options."""
        env = how["env"]
        own = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="exeat-database-")))
        shutil.copy(env["POSTGRES_PASSWORD_FILE"], own / "password")
        how["cwd"] = own
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            shutil.chown(own, "nobody")
            how |= {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid, "extra_groups": []}
            if subprocess.run(["test", "-x", self._programs / "postgres"], **how).returncode:
                # As in root's home. A copy would not do: it knows where it was installed.
                conda_install(own / "programs", [PROGRAMS["postgres"]])
                env["PATH"] = f"{own}/programs/bin:{os.defpath}"
        user = ("-U", env["POSTGRES_USER"], "--pwfile", str(own / "password"))
        initdb = ["initdb", "--no-sync", "-A", "scram-sha-256", "-E", "UTF8", *user, "data"]
        if subprocess.run(initdb, timeout=PATIENCE, **how).returncode:
            raise self._failure("postgres", "could not make its database")
        return ["-D", "data", "-k", ""]

    def _log(self, name: str) -> Path:
        return self._folder / "logs" / f"{name}.log"

    def _failure(self, name: str, what: str) -> Failed:
        return Failed(f"{name} {what}:\n{self._log(name).read_text(errors='replace')[-3000:]}")


def find_programs() -> Path:
    """The tests' own, if they are installed."""
    for prefix in (TOOLS / "programs", TOOLS / "fleet"):
        if all((prefix / "bin" / name).exists() for name in PROGRAMS):
            return prefix / "bin"
    conda_install(TOOLS / "fleet", [*PROGRAMS.values(), "opa=1.17"])
    return TOOLS / "fleet" / "bin"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _passes(command: list[str], path: str) -> bool:
    return subprocess.run(command, env={"PATH": path}, capture_output=True).returncode == 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)  # on SIGTERM, PostgreSQL waits for its clients
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _on_stop(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


def main() -> None:
    os.umask(0o022)
    programs = find_programs()
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    steps = {
        name
        for service in services.values()
        for name, wanted in service.get("depends_on", {}).items()
        if wanted["condition"] == "service_completed_successfully"
    }
    _on_stop(signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="exeat-fleet-")))
            fleet = Fleet(folder, programs, stack)
            for name, service in services.items():  # each comes after what it depends on
                print(f"starting {name}", flush=True)
                fleet.start(name, service, name in steps)
            print(fleet.local(WELCOME), flush=True)
            while True:
                time.sleep(1)
                fleet.report_ended()
        finally:
            _on_stop(lambda *_: None)  # a second Ctrl-C must not leave servers behind


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
