"""What an archive asks of its storage. A shelf checks nothing, and is not trusted."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

import orjson

from broker.heads import Head, State
from broker.keys import decode

BROKER = "broker"  # the writer of the broker's own acts
PAGE = 1000  # entries fetched at once

type Account = tuple[str, str, str]  # issuer, project and path


class Entry(NamedTuple):
    """A segment as the register lists it. Nothing here has been verified."""

    number: int
    writer: str
    state: State
    records: int
    size: int  # signed so far. An open segment of a writer on this machine may hold more
    signed_at: int
    sidecar: str  # the identity that shipped it, or empty
    token: str

    @classmethod
    def of(cls, number: int, writer: str, token: str) -> Self:
        """A head that can't be read is listed as open, so that readers go on and verify says so."""
        try:
            claims = orjson.loads(decode(token.split(".")[1]))
            records, size, iat = (int(claims[name]) for name in ("records", "size", "iat"))
            sidecar = str(claims.get("sidecar", ""))
            return cls(number, writer, claims["state"], records, size, iat, sidecar, token)
        except (ValueError, LookupError, TypeError, AttributeError):
            return cls(number, writer, "open", 0, 0, 0, "", str(token))

    @property
    def name(self) -> str:
        return f"{self.number:08d}-{self.writer}.jsonl"

    @property
    def is_local(self) -> bool:
        """Whether its writer appends to the file and signs the head itself."""
        return not self.sidecar and self.writer != BROKER


class Changes(NamedTuple):
    entries: Iterator[Entry]  # by number. It may repeat what an earlier call gave
    cursor: int  # for the next call, once all of these are dealt with


class Overtaken(Exception):
    """A head moved between being read and being replaced."""


class Edit(Protocol):
    """One transaction: all of it is stored, durably, or none."""

    def latest(self, writer: str) -> Entry | None: ...

    def register(self, writer: str, sign: Callable[[int], str]) -> Entry:
        """Number a new, empty segment, with the head that `sign` makes for that number."""

    def advance(self, entry: Entry, head: Head, token: str, data: bytes = b"") -> Entry:
        """Put `data` after what `entry` signed, and replace its head. May raise `Overtaken`."""


class Shelf(Protocol):
    """Every method blocks, and may be called from any thread."""

    def close(self) -> None: ...

    def count(self) -> int:
        """How many segments were ever registered."""

    def entries(self, after: int = 0, writer: str | None = None) -> Iterator[Entry]: ...

    def entry(self, number: int) -> Entry | None: ...

    def latest(self, writer: str) -> Entry | None: ...

    def changes(self, cursor: int) -> Changes: ...

    def read(self, entry: Entry, offset: int = 0) -> Generator[bytes]:
        """Lines as they are stored, a torn one too. May raise `FileNotFoundError`."""

    def is_alive(self, writer: str) -> bool:
        """Of a writer on this machine."""

    def holdings(self) -> Iterator[tuple[int, bool]]:
        """The number of each segment that takes room, and whether it is yet to be compressed."""

    def strays(self) -> list[str]:
        """The names of what is stored with no entry in the register."""

    def editing(self, writer: str) -> AbstractContextManager[Edit]:
        """Those who edit one writer's segments take turns."""

    def compress(self, entry: Entry) -> int | None:
        """Of a sealed segment. The bytes that it takes now, or None if there was nothing to do."""

    def discard(self, entry: Entry) -> None:
        """Remove the records of a segment whose head says that it is pruned."""

    def entitle(self, sidecar: str, account: Account) -> None: ...

    def is_entitled(self, sidecar: str, account: Account) -> bool:
        """To exactly this account."""
