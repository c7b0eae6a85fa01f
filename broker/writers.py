"""Which of the processes that write to the state folder are alive.

Each holds a lock that the kernel drops however it dies. A process id would not do: ids are
reused, and differ between containers that share the folder. A broker's remote writer can hold
no lock, so the broker keeps a mark for it until it leaves or lapses.
"""

import fcntl
import os
import secrets
from pathlib import Path

from broker.home import private_folder, sync


class Writer:
    """This process's presence. Take it before storing anything under its `id`."""

    def __init__(self, home: Path) -> None:
        self.id = secrets.token_hex(8)
        self._path = private_folder(private_folder(home) / "writers") / self.id
        self._lock = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def close(self) -> None:
        os.close(self._lock)
        self._path.unlink(missing_ok=True)


def is_alive(home: Path, writer: str) -> bool:
    try:
        with _path(home, writer).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so askers don't see askers
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return _mark(home, writer).exists()


def mark_remote(home: Path, writer: str) -> None:
    folder = private_folder(home / "writers")
    _mark(home, writer).touch(0o600)
    sync(folder)


def unmark_remote(home: Path, writer: str) -> None:
    _mark(home, writer).unlink(missing_ok=True)


def forget(home: Path, writer: str) -> None:
    """Remove what a dead writer left."""
    _path(home, writer).unlink(missing_ok=True)


def _path(home: Path, writer: str) -> Path:
    return home / "writers" / Path(writer).name


def _mark(home: Path, writer: str) -> Path:
    return _path(home, f"{writer}.remote")
