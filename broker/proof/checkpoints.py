"""Where each segment ended at one moment. Kept elsewhere, it binds even the key's owner."""

from collections.abc import Iterator
from typing import BinaryIO

import orjson

from broker.heads import Head, head_from
from broker.proof.archive import Archive
from broker.proof.envelope import Envelope, Sealer, Unproven, line_of
from broker.proof.keyring import PublicKeys
from broker.proof.report import Finding
from policies.errors import ExeatError


def write_checkpoint(archive: Archive) -> Iterator[bytes]:
    """It reads no record, but vouches for no head that is not the key's."""
    archive.require_log()
    sealer, last = Sealer(archive, "checkpoint"), 0
    registered = archive.shelf.count()
    yield sealer.opening({})
    for entry in archive.segments():
        head = archive.keys.head(entry.token, entry.number)
        if head is None or head.number != last + 1:
            raise _unsound(last + 1)
        last, (records, size, digest) = head.number, head.position
        members = {"number": last, "writer": head.writer, "state": head.state, "records": records}
        yield sealer.add(line_of(members | {"size": size, "hash": digest.decode()}))
    if last < registered:
        raise _unsound(last + 1)
    yield sealer.seal({"segments": last})


class Checkpoint:
    """Iterating gives its heads once. Afterwards `problem` says if they can't be trusted."""

    def __init__(self, file: BinaryIO, keys: PublicKeys) -> None:
        self.problem: Finding | None = None
        self.segments = 0
        self._file = file
        self._keys = keys

    def __iter__(self) -> Iterator[Head]:
        try:
            for line in Envelope(self._file, "checkpoint", self._keys):
                self.segments += 1
                yield _head(line, self.segments)
        except Unproven as error:
            self.problem = Finding("bad_checkpoint", "the checkpoint", None, error.reason)


def _head(line: bytes, number: int) -> Head:
    try:
        members = orjson.loads(line)
    except ValueError:
        members = None
    match members:
        case {
            "number": int(found),
            "writer": str(),
            "state": "open" | "closed" | "recovered" | "pruned",
            "records": int(),
            "size": int(),
            "hash": str(),
        } if found == number:
            return head_from(members)
    raise Unproven(f"its line {number + 1} is damaged")


def _unsound(number: int) -> ExeatError:
    return ExeatError(f"the head of segment {number} is gone or forged", "run exeat audit verify")
