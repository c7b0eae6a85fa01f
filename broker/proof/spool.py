"""Where a fleet's sidecar keeps its journal until the broker has it.

`spool/IDENTITY/WRITER/PART.jsonl`. A writer's folder is locked by whoever ships it: the writer
while it lives, and afterwards any sidecar with the same identity.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Self

from broker.heads import Head
from broker.home import private_folder, sync
from broker.records import MAX_LINE, VERSION, Position, encode
from broker.segments import Segment

BATCH = 512 * 1024  # in one shipment, unless a single line is longer


def spools_of(home: Path, identity: str) -> Path:
    name = sha256(identity.encode(errors="replace")).hexdigest()[:16]
    return private_folder(private_folder(private_folder(home) / "spool") / name)


class Spool:
    """One writer's folder, with its lock. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._lock)
            raise

    @classmethod
    def create(cls, spools: Path, writer: str) -> Self:
        """Locked before it has its name, so that nobody takes it for a dead writer's."""
        spool = cls(private_folder(spools / f".{writer}"))
        spool.folder = spool.folder.rename(spools / writer)
        sync(spools)
        return spool

    @classmethod
    def orphans(cls, spools: Path) -> Iterator[Self]:
        """Each is the caller's to close."""
        for folder in sorted(spools.glob("[!.]*")):
            try:
                spool = cls(folder)
            except (BlockingIOError, FileNotFoundError, NotADirectoryError):
                continue
            yield spool

    def close(self) -> None:
        os.close(self._lock)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def mark_closed(self) -> None:
        """Its writer ended well. Without the mark it is only reported as having crashed."""
        with suppress(OSError):
            (self.folder / "closed").touch()

    def was_closed(self) -> bool:
        return (self.folder / "closed").exists()

    def path(self, part: int) -> Path:
        return self.folder / f"{part:08d}.jsonl"

    def parts(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]" * 8 + ".jsonl"))

    def read(self, part: int, offset: int, end: int | None) -> bytes:
        """Whole lines, up to `end` or else to whatever a crash tore."""
        with self.path(part).open("rb") as file:
            file.seek(offset)
            data = file.read(BATCH if end is None else max(0, min(BATCH, end - offset)))
            if b"\n" not in data and len(data) == BATCH:
                data += file.readline(MAX_LINE - BATCH)
        data = data.partition(b"\0")[0]
        return data[: data.rfind(b"\n") + 1]


class SpoolKeeper:
    """Keeps a living writer's segments for its `Journal`. Nothing is signed here."""

    def __init__(self, spool: Spool, limit: int, clock: Callable[[], float]) -> None:
        self.segments: dict[int, Segment] = {}  # by part, until the broker has all of one
        self.shipped = 1, 0  # a part, and how much of it the broker has
        self.rejected = False
        self._spool = spool
        self._limit = limit
        self._clock = clock
        self._part = 0

    def start(self) -> Segment:
        part, writer = self._part + 1, self._spool.folder.name
        self._spool.path(part).unlink(missing_ok=True)  # left by an attempt that failed
        segment = Segment(self._spool.path(part), Head(part, writer, "open", Position()))
        try:
            header = {"type": "segment", "time": self._clock(), "v": VERSION}
            segment.append([encode(header | {"number": part, "writer": writer})])
            sync(self._spool.folder)
        except BaseException:
            os.close(segment.descriptor)
            raise
        self._part, self.segments[part] = part, segment
        return segment

    def checkpoint(self, segment: Segment) -> None:
        """While this raises, the journal takes no records, and so requests are refused."""
        position = segment.position
        os.fsync(segment.descriptor)
        if self.rejected:
            raise OSError(errno.EPERM, "the broker rejected it")
        sizes = (each.position.size for each in list(self.segments.values()))
        if sum(sizes) - self.shipped[1] > self._limit:
            raise OSError(errno.ENOBUFS, "its spool is full, as the broker is away")
        segment.head = segment.head._replace(position=position)

    def finish(self, segment: Segment) -> None:
        segment.trim()
        os.fsync(segment.descriptor)
        os.close(segment.descriptor)
        segment.head = segment.head._replace(state="closed", position=segment.position)

    def is_in_place(self, segment: Segment) -> bool:
        """A new file would not help: the shipper finds the loss, and stops the journal."""
        return True
