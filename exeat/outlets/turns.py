"""One process at a time sends to a collector. Should two ever overlap, it gets duplicates."""

import fcntl
import os
import secrets
import time
from pathlib import Path
from typing import Protocol

from broker.home import private_folder
from broker.stores.interface import Papers

LEASE_SECONDS = 15

_KIND = "collector-turn"


class Turn(Protocol):
    """Both methods block."""

    def take(self) -> bool:
        """Or keep. Call it a few times in each `LEASE_SECONDS`."""

    def give_up(self) -> None: ...


class Lock:
    """On one machine, where a killed holder's turn ends at once."""

    def __init__(self, home: Path, key: str) -> None:
        self._path = home / "collectors" / f"{key.replace('/', '@')}.lock"
        self._file: int | None = None

    def take(self) -> bool:
        if self._file is None:
            private_folder(self._path.parent)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def give_up(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


class Lease:
    """Among replicas."""

    def __init__(self, papers: Papers, key: str) -> None:
        self._papers, self._key = papers, key
        self._body = {"v": 1, "holder": secrets.token_hex(8)}

    def take(self) -> bool:
        paper = self._papers.get(_KIND, self._key)
        if paper and paper.body != self._body:
            return False
        until, version = time.time() + LEASE_SECONDS, paper.version if paper else 0
        put = self._papers.put(_KIND, self._key, self._body, expires=until, if_version=version)
        return put is not None

    def give_up(self) -> None:
        if (paper := self._papers.get(_KIND, self._key)) and paper.body == self._body:
            self._papers.delete(_KIND, self._key, if_version=paper.version)
