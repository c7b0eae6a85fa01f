"""A manager on this machine: where it is found, and how it is started and stopped.

Each configuration file has its own, so no agent is ever run under another file's rules.

    EXEAT_HOME/managers/HASH.sock, .log
    EXEAT_HOME/managers/HASH.lock      held by the manager while it lives
    EXEAT_HOME/managers/HASH.start     held by whoever is starting it
"""

import fcntl
import hashlib
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Self

from exeat.home import state_home
from exeat.sandboxes.client.pace import Pace
from exeat.service.errors import Forbidden, Unavailable
from policies.errors import ExeatError

PATIENCE = 120  # seconds, for a manager to start or to stop
IDLE = "15m"  # after which one that was started on demand ends, if no sandbox is awake
MAX_LOG = 10 * 2**20  # at a start, a longer log is moved aside

_GLANCE = 0.02
_TAIL = 4000


@dataclass(frozen=True)
class Local:
    file: str | None
    """None, where the environment alone names a broker."""
    home: Path
    broker: str

    @classmethod
    def of(cls, config: str | os.PathLike[str] | None, home: Path | None = None) -> Self:
        broker, file = os.environ.get("EXEAT_BROKER", ""), config or "exeat.yaml"
        is_absent = broker and config is None and not os.path.lexists(file)
        here = "" if os.path.isabs(file) else os.getcwd()  # which may have been deleted
        named = None if is_absent else os.path.join(here, file)
        return cls(named, home or state_home(), broker)

    @cached_property
    def address(self) -> str:
        """The file itself may be a link that moves, so only its folder is resolved."""
        folder, name = os.path.split(self.file or "")
        return _stem(self.home, folder and os.path.realpath(folder), name, self.broker)

    @property
    def socket(self) -> Path:
        return Path(f"{self.address}.sock")

    @property
    def lock(self) -> Path:
        return Path(f"{self.address}.lock")

    @property
    def log(self) -> Path:
        return Path(f"{self.address}.log")

    def __str__(self) -> str:
        return f"the manager of {self.file or self.broker}"

    async def headers(self, pace: Pace) -> str:
        return "Host: localhost\r\n"

    @contextmanager
    def short_address(self) -> Iterator[str]:
        """A socket's address may have only 107 bytes, and the state folder's may be longer."""
        folder = os.open(self.socket.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)

    def dial(self) -> "Socket":
        """It starts the manager if none runs."""
        if connection := self.try_dial():
            return connection
        if self.file and not os.path.lexists(self.file):
            raise ExeatError(f"there is no {self.file}", "`exeat init` writes one")
        with self._opened(".start") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            deadline = time.monotonic() + PATIENCE
            while self.is_running():  # and is on its way up or down
                if connection := self.try_dial():
                    return connection
                self._pause(deadline, "answer")
            return self._start(deadline)

    def try_dial(self) -> "Socket | None":
        connection = socket.socket(socket.AF_UNIX)
        try:
            with self.short_address() as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                return None
            raise
        if _peer(connection)[1] != os.geteuid():  # it would be sent files, and be believed
            connection.close()
            raise Forbidden(f"{self.socket} is another user's", "set an EXEAT_HOME of your own")
        return connection

    @contextmanager
    def managing(self) -> Iterator[None]:
        """For the manager itself."""
        with self._opened(".lock") as lock:
            deadline = time.monotonic() + 1  # `is_running` holds it for a moment
            while not _take(lock, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    hint = "`exeat sandbox serve --stop` ends it"
                    raise ExeatError(f"{self} is running already", hint)
                time.sleep(_GLANCE)
            yield

    def is_running(self) -> bool:
        if not self.lock.exists():
            return False
        with self.lock.open("rb") as lock:
            return not _take(lock, fcntl.LOCK_SH)

    def stop(self) -> bool:
        """Returns whether one was running, once it has put its sandboxes away."""
        deadline, was_running, is_told = time.monotonic() + PATIENCE, False, False
        while self.is_running():
            was_running = True
            if not is_told and (connection := self.try_dial()):
                with connection:
                    pid = manager_pid(connection)
                if not pid:
                    raise ExeatError(f"{self} runs in another container", "stop it from there")
                os.kill(pid, signal.SIGTERM)
                is_told = True
            self._pause(deadline, "stop")
        return was_running

    def _start(self, deadline: float) -> "Socket":
        import subprocess

        if self.log.exists() and self.log.stat().st_size > MAX_LOG:
            self.log.replace(f"{self.log}.1")
        # With -P, or a folder named exeat that an agent left in the project would be imported.
        command = [sys.executable, "-P", "-m", "exeat", "sandbox", "serve", "--idle", IDLE]
        with self._opened(".log") as log:
            begin = log.tell()
            process = subprocess.Popen(
                [*command, "-c", self.file] if self.file else command,
                cwd=os.path.dirname(self.file or "/"),
                env=_environment(self.home),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # or it would be a zombie
        while not (connection := self.try_dial()):
            if process.returncode is not None and not self.is_running():
                raise self._failure(begin)
            self._pause(deadline, "start")
        return connection

    def _failure(self, begin: int) -> Unavailable:
        said = self.log.read_bytes()[begin:][-_TAIL:].decode(errors="replace").strip()
        reason, _, hint = said.rpartition("exeat: ")[2].partition("\n  fix: ")
        return Unavailable(f"the manager can't start: {reason}", hint or f"see {self.log}")

    def _pause(self, deadline: float, verb: str) -> None:
        if time.monotonic() > deadline:
            raise Unavailable(f"{self} did not {verb} within {PATIENCE}s", f"see {self.log}")
        time.sleep(_GLANCE)

    def _opened(self, suffix: str) -> IO[bytes]:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.socket.parent.mkdir(mode=0o700, exist_ok=True)
        return open(self.address + suffix, "ab")


type Socket = socket.socket


def manager_pid(connection: Socket) -> int:
    """0, if this process can't see it."""
    return _peer(connection)[0]


def _peer(connection: Socket) -> tuple[int, ...]:
    """Its process, user and group."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


@lru_cache(64)
def _stem(home: Path, *parts: str) -> str:
    return f"{home}/managers/{hashlib.sha256(os.fsencode(chr(0).join(parts))).hexdigest()[:16]}"


def _take(lock: IO[bytes], how: int) -> bool:
    try:
        fcntl.flock(lock, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _environment(home: Path) -> dict[str, str]:
    """The manager starts in another folder, from which a relative path would lead elsewhere."""
    named = [name for name in ("EXEAT_TOKEN_FILE", "EXEAT_BROKER_CA") if os.environ.get(name)]
    paths = {name: os.path.abspath(os.environ[name]) for name in named}
    if search := os.environ.get("PYTHONPATH"):
        paths["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search.split(os.pathsep)))
    return {**os.environ, **paths, "EXEAT_HOME": str(home)}
