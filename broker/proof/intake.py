"""Taking a sidecar's journal: only what extends the chain is stored, and then countersigned."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from io import BytesIO
from itertools import islice

from broker.heads import Head
from broker.proof.archive import Archive
from broker.proof.shelf import Account, Entry, Overtaken
from broker.proof.shipment import Receipt, Rejected, Shipment
from broker.proof.vetting import vet
from broker.records import MAX_LINE, Position, extend
from policies.errors import Code, Refusal

MAX_SEGMENT = 1024**3  # far above where a sidecar starts the next


def receive(archive: Archive, sidecar: str, shipment: Shipment) -> Receipt:
    """Blocks. A repeat is accepted, and a gap is answered with the place to resume from.

    All is checked before the transaction, which only holds if the head has not moved since.
    """
    for _ in range(3):
        with suppress(Overtaken):
            return _receive(archive, sidecar, shipment)
    raise Refusal(Code.JOURNAL_FAILED, "this journal is being shipped twice at once", "try again")


def _receive(archive: Archive, sidecar: str, shipment: Shipment) -> Receipt:
    entry = archive.shelf.latest(shipment.writer) or _register(archive, sidecar, shipment)
    head = archive.keys.head(entry.token, entry.number)
    if head is None:  # perhaps a key that has not reached this replica yet
        reason = f"no key of this broker signed the head of {entry.name}"
        raise Refusal(Code.JOURNAL_FAILED, reason, "run exeat audit verify")
    if not sidecar or head.sidecar != sidecar:
        raise Rejected("this writer's journal is another identity's")
    if head.state == "pruned":
        raise Rejected("this journal has been pruned")
    if shipment.part > head.part:
        raise Rejected(f"the broker lacks the end of part {head.part}, which comes before this")

    data, held = shipment.lines.encode(), _part(archive, entry, head, shipment)
    if shipment.offset > held.size:
        if held.state != "open":
            raise Rejected(f"part {shipment.part} has ended")
        return _receipt(head)
    known = held.size - shipment.offset
    _check_repeat(archive, held, shipment.offset, data[:known])
    if shipment.end and len(data) < known:
        raise Rejected(f"part {shipment.part} goes on after this end")
    if held.state != "open":
        if data[known:]:
            raise Rejected(f"part {shipment.part} has ended")
        return _receipt(head)
    head = head._replace(position=_vetted(archive, head, data[known:]))
    return _store(archive, entry, head, data[known:], shipment)


def _register(archive: Archive, sidecar: str, shipment: Shipment) -> Entry:
    if shipment.part > 1:
        raise Rejected("the broker does not have the start of this journal")
    with archive.shelf.editing(shipment.writer) as edit:
        return edit.latest(shipment.writer) or archive.register(edit, shipment.writer, sidecar, 1)


def _part(archive: Archive, latest: Entry, head: Head, shipment: Shipment) -> Entry:
    if shipment.part == head.part:
        return latest
    return next(islice(archive.shelf.entries(writer=head.writer), shipment.part - 1, None), latest)


def _check_repeat(archive: Archive, entry: Entry, offset: int, data: bytes) -> None:
    stored = bytearray()
    if data:
        with suppress(FileNotFoundError), closing(archive.shelf.read(entry, offset)) as lines:
            while len(stored) < len(data) and (line := next(lines, b"")):
                stored += line
    if stored[: len(data)] != data:
        raise Rejected(f"these are not the records that the broker holds after byte {offset}")


def _vetted(archive: Archive, head: Head, data: bytes) -> Position:
    end = head.position
    if end.size + len(data) > MAX_SEGMENT:
        raise Rejected(f"part {head.part} is over {MAX_SEGMENT:,} bytes")
    entitled: Callable[[Account], bool] = cache(partial(archive.shelf.is_entitled, head.sidecar))
    for line in BytesIO(data):
        where = f"record {end.records + 1} of part {head.part}"
        if len(line) > MAX_LINE or (after := extend(end, line)) is None:
            raise Rejected(f"{where} does not follow the one before it")
        try:
            vet(line, head.writer, None if end.records else head.part, entitled)
        except ValueError as error:
            raise Rejected(f"{where} is refused: {error}") from None
        end = after
    return end


def _store(archive: Archive, entry: Entry, head: Head, data: bytes, shipment: Shipment) -> Receipt:
    if shipment.end:
        head = head._replace(state="recovered" if shipment.end == "recovered" else "closed")
    with archive.shelf.editing(head.writer) as edit:
        archive.advance(edit, entry, head, data)
        if shipment.end == "rolled":  # at once, so that a journal that stops here is still open
            archive.register(edit, head.writer, head.sidecar, head.part + 1)
            return Receipt(part=head.part + 1, size=0, ended=False)
    return _receipt(head)


def _receipt(head: Head) -> Receipt:
    return Receipt(part=head.part, size=head.position.size, ended=head.state != "open")
