"""All of a log's segments and their signed heads, in files or in PostgreSQL."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from broker.heads import Head, sign_head
from broker.journal import SEGMENT_SECONDS, SEGMENT_SIZE
from broker.proof.files import FileShelf
from broker.proof.keyring import JournalKeys
from broker.proof.shelf import BROKER, Changes, Edit, Entry, Shelf
from broker.records import MAX_LINE, VERSION, Position, encode, seal
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.stores.postgres import Postgres

ABANDONED_SECONDS = 120  # of silence from a sidecar whose journal is open

log = logging.getLogger(__name__)


class Archive:
    """Every method blocks, and may be called from any thread of any replica."""

    def __init__(
        self, shelf: Shelf, keys: JournalKeys, clock: Callable[[], float] = time.time
    ) -> None:
        self.shelf = shelf
        self.keys = keys
        self.clock = clock

    def close(self) -> None:
        self.shelf.close()

    def require_log(self) -> None:
        if not self.shelf.count():
            raise ExeatError("there is no audit log yet", "check EXEAT_HOME, or give --broker")
        if not self.keys.public():  # signing would make a new one
            raise ExeatError("the log's key is gone", "restore keys/journal.pem from a backup")

    def segments(self, after: int = 0) -> Iterator[Entry]:
        """By number, pruned ones too."""
        return self.shelf.entries(after)

    def segment(self, number: int) -> Entry | None:
        return self.shelf.entry(number)

    def size(self) -> int:
        """Of all signed records that are still kept, before compression."""
        return sum(entry.size for entry in self.segments() if entry.state != "pruned")

    def changes(self, cursor: int = 0) -> Changes:
        """Segments that may have grown, been sealed or been pruned since `cursor`. 0 gives all."""
        return self.shelf.changes(cursor)

    def lines(self, entry: Entry, offset: int = 0) -> Iterator[bytes]:
        """Whole lines from the byte at `offset`, not verified. None if the segment is gone."""
        if entry.state == "pruned":
            return
        with suppress(FileNotFoundError), closing(self.shelf.read(entry, offset)) as stored:
            for line in stored:
                offset += len(line)
                if not line.endswith(b"\n") or b"\0" in line:
                    return  # torn by a crash, or still being written
                if offset > entry.size and not entry.is_local:
                    return  # of a transaction that may yet fail
                yield line

    def is_running(self, entry: Entry) -> bool:
        """Whether more may soon be written to it."""
        if entry.state != "open":
            return False
        if entry.is_local:
            return self.shelf.is_alive(entry.writer)
        return entry.writer == BROKER or self.clock() - entry.signed_at < ABANDONED_SECONDS

    def entitle(self, sidecar: str, issuer: str, project: str, path: str) -> None:
        """Let this identity ship the records of an agent, and of all below it, from now on."""
        if not self.shelf.is_entitled(sidecar, (issuer, project, path)):
            self.shelf.entitle(sidecar, (issuer, project, path))

    def record(self, act: str, members: Mapping[str, object]) -> None:
        """One of the broker's own acts. Returns once it is stored and signed."""
        with self.recording(act, [members]):
            pass

    @contextmanager
    def recording(self, act: str, each: Sequence[Mapping[str, object]]) -> Iterator[Edit]:
        """These records are stored together with the caller's edits, or neither is."""
        first = {"type": act, "time": self.clock()}
        bodies = [encode({**first, **members, **first}) for members in each]
        if any(len(body) > MAX_LINE - 100 for body in bodies):
            raise ExeatError(f"the record of this {act} is over {MAX_LINE:,} bytes")
        while True:
            with self.shelf.editing(BROKER) as edit:
                if (opened := self._open_for_acts(edit)) is None:
                    self.register(edit, BROKER)
                    continue  # committed before it has a file, which would else look like a stray
                entry, head = opened
                if not head.position.records:
                    header = {"v": VERSION, "number": head.number, "writer": BROKER}
                    bodies.insert(0, encode(first | {"type": "segment"} | header))
                data, end = seal(bodies, head.position)
                self.advance(edit, entry, head._replace(position=end), data)
                yield edit
                return

    def register(self, edit: Edit, writer: str, sidecar: str = "", part: int = 0) -> Entry:
        empty = Head(0, writer, "open", Position(), sidecar, part)
        return edit.register(writer, lambda number: self._sign(empty._replace(number=number)))

    def advance(self, edit: Edit, entry: Entry, head: Head, data: bytes = b"") -> Entry:
        return edit.advance(entry, head, self._sign(head), data)

    def _open_for_acts(self, edit: Edit) -> tuple[Entry, Head] | None:
        """The broker's open segment, unless it is time for another."""
        entry = edit.latest(BROKER)
        if entry and entry.state == "open":
            head = self.keys.head(entry.token, entry.number)
            same_day = entry.signed_at // SEGMENT_SECONDS == self.clock() // SEGMENT_SECONDS
            if head is None:  # it is evidence, and is left as it is
                log.error("no key of this broker signed %s: run exeat audit verify", entry.name)
            elif same_day and entry.size < SEGMENT_SIZE:
                return entry, head
            else:
                self.advance(edit, entry, head._replace(state="closed"))
        return None

    def _sign(self, head: Head) -> str:
        return sign_head(head, self.keys.signer(), self.clock())


def open_archive(
    home: Path, postgres: "Postgres | None" = None, clock: Callable[[], float] = time.time
) -> Archive:
    """In PostgreSQL if there is one, else in `home`. The keys are in `home` either way."""
    if postgres is None:
        return Archive(FileShelf(home), JournalKeys(home), clock)
    from broker.proof.tables import TableShelf  # psycopg is an extra

    return Archive(TableShelf(postgres), JournalKeys(home), clock)
