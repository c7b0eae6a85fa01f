"""The sandboxes on the disk. A record is replaced whole, and is what makes a folder count.

sandboxes/PROJECT/
    lock                  held by the one manager
    ID/record.json
    ID/files-N/           home/ and workspace/
    ID/snapshot-N/        the same
    ID.until-TIME/        a sandbox whose TTL has ended, kept until then for its files
"""

import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from pydantic import BaseModel, Field

from exeat.links import real
from exeat.sandboxes.terms import Conflict, Persistence, Scope, Visibility
from exeat.sandboxes.trees import remove_tree
from exeat.terminal import note
from policies.errors import ExeatError

VERSION = 1
FIRST_FILES = "files-0"

_RECORD = "record.json"
ID = re.compile(r"[0-9a-f]{12}")
_ASIDE = re.compile(r"[0-9a-f]{12}\.until-([0-9]+)")
_Folder = Annotated[str, Field(pattern=r"^(files|snapshot)-[0-9a-f]+$")]


class Seat(BaseModel):
    """An attached agent."""

    task: str | None
    path: str
    by: str
    placeholders: dict[str, str] = {}
    """Kept through hibernation, since files may hold them. They are worth nothing elsewhere."""


class Shelved(BaseModel):
    """A snapshot."""

    folder: _Folder
    created_at: float
    size: int
    automatic: bool


class Record(BaseModel):
    version: int = VERSION
    id: str
    name: str
    owner: str
    team: str | None
    visibility: Visibility
    scope: Scope | None
    key: str
    slot: str | None
    """What `obtain` finds it by."""
    profile: str | None
    runtime: str
    isolation: str
    persistence: Persistence
    warm: bool = False
    forked_from: str | None = None
    created_at: float
    used_at: float
    expires_at: float
    files: _Folder = FIRST_FILES
    agents: dict[str, Seat] = {}
    snapshots: dict[str, Shelved] = {}


class Store:
    """Every method blocks."""

    def __init__(self, home: Path, project: str) -> None:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / "sandboxes").mkdir(mode=0o700, exist_ok=True)
        self._top = real(home) / "sandboxes" / project
        self._top.mkdir(mode=0o700, exist_ok=True)
        self._lock = (self._top / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise Conflict(
                f"another process manages the sandboxes of the project {project}",
                "stop it with `exeat sandbox serve --stop -c ITS-FILE`, or give this file another "
                "`project:`",
            ) from None

    def close(self) -> None:
        self._lock.close()

    def folder(self, identifier: str) -> Path:
        return self._top / identifier

    def make(self, identifier: str, *, with_files: bool = True) -> None:
        self.folder(identifier).mkdir(mode=0o700)
        for name in ("home", "workspace") if with_files else ():
            (self.folder(identifier) / FIRST_FILES / name).mkdir(mode=0o755, parents=True)

    def spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._top)

    def save(self, identifier: str, content: str, *, flush: bool = True) -> None:
        """Without `flush` it outlasts this process, but perhaps not a loss of power."""
        path = f"{self._top}/{identifier}/{_RECORD}"
        with open(f"{path}.new", "wb") as file:
            file.write(content.encode())
            file.flush()
            if flush:
                os.fsync(file.fileno())
        os.rename(f"{path}.new", path)
        for folder in (self.folder(identifier), self._top) if flush else ():
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def forget(self, identifier: str) -> None:
        """From now on its folder is only what a crash may leave."""
        (self.folder(identifier) / _RECORD).unlink(missing_ok=True)

    def remove(self, identifier: str) -> None:
        self.forget(identifier)
        remove_tree(self.folder(identifier))

    def set_aside(self, identifier: str, until: int) -> Path:
        return self.folder(identifier).rename(self._top / f"{identifier}.until-{until}")

    def find_aside(self) -> dict[Path, int]:
        """Each with the time until which it is kept."""
        found = ((folder, _ASIDE.fullmatch(folder.name)) for folder in self._top.iterdir())
        return {folder: int(match[1]) for folder, match in found if match}

    def recover(self) -> Iterator[Record]:
        """Each record. What no record names was left by a crash, and is removed."""
        for folder in sorted(self._top.iterdir()):
            if not ID.fullmatch(folder.name):
                continue
            if _RECORD not in os.listdir(folder):  # `exists` takes a failing disk for a no
                clear_away(folder)
            elif record := _read(folder):
                named = {record.files, *(each.folder for each in record.snapshots.values())}
                for entry in folder.iterdir():
                    if entry.is_dir() and entry.name not in named:
                        clear_away(entry)
                yield record


def new_id() -> str:
    return os.urandom(6).hex()


def clear_away(folder: Path) -> None:
    """What nobody is waiting for. If it can't be removed, that stops nothing else."""
    try:
        remove_tree(folder)
    except OSError as error:
        note(f"warning: can't remove {folder}: {error.strerror}")


def _read(folder: Path) -> Record | None:
    try:
        data = json.loads((folder / _RECORD).read_bytes())
        if data["version"] > VERSION:
            raise ExeatError(f"{folder / _RECORD} was written by a newer exeat", "upgrade exeat")
        if (record := Record.model_validate(data)).id == folder.name:
            return record
    except (ValueError, KeyError, TypeError):
        pass
    note(f"warning: {folder / _RECORD} is damaged, so that sandbox is left as it is, and unused")
    return None
