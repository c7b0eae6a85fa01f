"""One segment's lines as rows of the index.

A shipped segment's writer may be hostile. So each value's type and size is checked before it is
stored, and a record can refer only to its own segment's contexts and its own writer's decisions.
"""

from collections.abc import Iterable
from typing import Any

from orjson import dumps, loads

from broker.audit import CONTEXT, STATUS, Record, microseconds
from broker.records import CLIPPED, VERSION
from broker.search.schema import Session

MAX_RECORD = 256 * 1024  # bytes of a decision, an outcome or a shipped act
MAX_TEXT = 4096  # of a context's members
MAX_ID = 80
MAX_DEPTH = 64  # of nesting. Parsers give up at about 200, and then lose a whole page
MAX_NUMBER = 2**53
_FLUSH_BYTES = 4 * 2**20

_ENDING = slice(6, 14)  # of a request's columns
_OPEN = ("open", None, None, None, None, 0, "", None)
_DECISION = (str, str, str, str, int, list, list)
_OUTCOME = (int, int, str)
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)


class Intake:
    def __init__(self, db: Session, segment: int, writer: str, sidecar: str, seq: int) -> None:
        self.seq = seq
        self.flaws = self.first_flaw = 0
        self.reason = ""
        self.unjoined = False  # whether a decision or an outcome was stored without the other
        self._db, self._segment, self._writer, self._sidecar = db, segment, writer, sidecar
        self._prefix = f"{writer}-"
        known = "SELECT number, seq FROM search_contexts WHERE segment = ?"
        self._context_numbers: dict[int, int] = dict(db.run(known, (segment,)))
        self._awaited: dict[str, list[Any]] = {}
        self._new: dict[str, list[Any]] = {
            f"search_{name}": [] for name in ("contexts", "requests", "endings", "acts")
        }
        self._requests = self._new["search_requests"]

    def take(self, lines: Iterable[bytes], at: int, number: int) -> tuple[int, int, bytes]:
        """From offset `at`, after `number` records. Returns the same of the end, and its line."""
        line, flush_at = b"", at + _FLUSH_BYTES
        for line in lines:
            number += 1
            self.seq += 1
            try:
                record = loads(line)
                kind = record["type"]
                if len(line) > MAX_RECORD and kind != "context" and self._is_bounded(kind):
                    raise ValueError
                if kind == "decision":
                    self._decision(record, at)
                elif kind == "outcome":
                    self._outcome(record)
                else:
                    self._other(record, at, number)
            except _MALFORMED:
                self._flaw(number, "is damaged")
            at += len(line)
            if at > flush_at:
                flush_at = at + _FLUSH_BYTES
                self._flush()
        self._flush()
        return at, number, line

    def _is_bounded(self, kind: str) -> bool:
        return bool(self._sidecar) or kind in ("decision", "outcome", "count")

    def _flaw(self, number: int, reason: str) -> None:
        if not self.flaws:
            self.first_flaw, self.reason = number, reason
        self.flaws += 1

    def _flush(self) -> None:
        self.unjoined = self.unjoined or bool(self._awaited or self._new["search_endings"])
        self._awaited.clear()
        for table, rows in self._new.items():
            if rows:
                self._db.insert(table, rows)
                rows.clear()

    def _id(self, record: Record) -> str:
        its: str = record["id"]
        if len(its) > MAX_ID or not its.startswith(self._prefix):
            raise ValueError
        return its

    def _decision(self, record: Record, at: int) -> None:
        its, code, detail = self._id(record), record["code"], record["detail"] or {}
        protocol, method, host = record["protocol"], record["method"], record["host"]
        path, port = record["path"], record["port"]
        query, secrets = record["query"], record["secrets"]
        kinds = tuple(map(type, (protocol, method, host, path, port, query, secrets)))
        if kinds != _DECISION or type(detail) is not dict or not 0 <= port <= 65535:
            raise ValueError
        names = "[]"
        if secrets or query:
            secrets = [each for each in secrets if each != CLIPPED]
            used = [name for name, _, _ in secrets]
            if "\0" in "".join(used + query):  # which also raises unless all are text
                used = [name.replace("\0", r"\x00") for name in used]
            names = dumps(used).decode()
        row = [
            *(self.seq, _time(record), self._context_numbers[record["context"]], host, names, 1),
            *(_OPEN if code is None else _refusal(code)),
            *(its, at, protocol, method, port, path, _json((query, secrets, detail))),
        ]
        self._requests.append(row)
        if code is None:
            self._awaited[its] = row

    def _outcome(self, record: Record) -> None:
        its, status, code = self._id(record), record["status"], record.get("code")
        sent, received, address = record["sent"], record["received"], record["address"]
        if (
            (type(sent), type(received), type(address)) != _OUTCOME
            or not (0 <= sent < MAX_NUMBER and 0 <= received < MAX_NUMBER)
            or not (status is None or (type(status) is int and 0 <= status < 1000))
            or not (code is None or type(code) is str)
        ):
            raise ValueError
        ending: tuple[Any, ...]
        if record.get("refused"):
            ending = ("refused", code, STATUS.get(code or ""), sent, received, 0, address, None)
        else:
            outcome, scrubbed = "failed" if code else "complete", 1 if record.get("scrubbed") else 0
            ending = (outcome, code, status, sent, received, scrubbed, address, _time(record))
        if row := self._awaited.pop(its, None):
            row[_ENDING] = ending
        else:
            late = (self.seq, self._segment, its, *ending)
            self._new["search_endings"].append(late)

    def _other(self, record: Record, at: int, number: int) -> None:
        match record["type"]:
            case "segment":
                if record["v"] > VERSION:
                    self._flaw(number, "is in a newer format: upgrade exeat")
            case "context":
                self._context(record, at)
            case "count":
                its, context = self._id(record), self._context_numbers[record["context"]]
                first = (
                    self.seq,
                    _time(record),
                    context,
                    "",
                    "[]",
                    _number(record["count"], 2**31, 1),
                )
                request = its, at, "", "", None, "", "[[],[],{}]"
                self._requests.append((*first, *_refusal(record["code"]), *request))
            case act:
                self._act(_text(act), record, number)

    def _context(self, record: Record, at: int) -> None:
        if (number := _number(record["context"], MAX_NUMBER)) in self._context_numbers:
            raise ValueError
        members = [
            None if name == "task" and record[name] is None else _text(record[name])
            for name in CONTEXT
        ]
        row = self.seq, self._segment, number, at, self._writer, *members
        self._new["search_contexts"].append(row)
        self._context_numbers[number] = self.seq

    def _act(self, act: str, record: Record, number: int) -> None:
        when = _time(record)
        named = [
            _text(record.pop(name)) if isinstance(record.get(name), str) else None
            for name in ("by", "agent", "project", "issuer")
        ]
        rest = {key: value for key, value in record.items() if key not in ("type", "time", "hash")}
        row = self.seq, when, self._segment, number, act, *named, self._sidecar
        self._new["search_acts"].append((*row, _json(rest)))


def _refusal(code: object) -> tuple[Any, ...]:
    return "refused", _text(code), STATUS.get(_text(code)), 0, 0, 0, "", None


def _json(value: Any) -> str:
    text = dumps(value).decode()
    if len(text) > 2 * MAX_DEPTH and text.count("{") + text.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            within = (each.values() if type(each) is dict else each for each in level)
            level = [each for those in within for each in those if type(each) in (dict, list)]
        if level:
            raise ValueError
    return text


def _time(record: Record) -> int:
    if not 0 <= (seconds := record["time"]) < 2**37:
        raise ValueError
    return microseconds(seconds)


def _text(value: object) -> str:
    if type(value) is not str or len(value) > MAX_TEXT:
        raise ValueError
    return value


def _number(value: object, above: int, least: int = 0) -> int:
    if type(value) is not int or not least <= value < above:
        raise ValueError
    return value
