"""Reading the journal's files as they are, with no index and no register of heads.

Commands ask `broker.search`, whose rows the tests hold equal to these.
"""

import io
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from broker.database import NewerFormat, explained
from broker.records import CLIPPED, VERSION, lines
from broker.writers import is_alive
from policies.errors import Code, ExeatError

type Record = dict[str, Any]

STATUS = {code.value: code.status for code in Code}
CONTEXT = (
    *("agent", "task", "project", "issuer", "chain", "trust"),
    *("sandbox", "launched_by", "policy_revision", "runtime", "isolation", "profile"),
)
_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditRow:
    """Text that an agent chose is as it was sent: escape it for wherever it is shown."""

    time: str  # RFC 3339, in UTC
    decision_id: str
    agent: str
    decision: str  # allow or deny
    code: str | None
    method: str = ""
    host: str = ""
    port: int | None = None
    path: str = ""
    status: int | None
    bytes_sent: int | None  # None while the outcome is open or unknown
    bytes_received: int | None
    secrets: tuple[str, ...] = ()
    launched_by: str
    task: str | None
    sandbox: str
    policy_revision: str
    project: str
    protocol: str = ""
    outcome: str  # complete, failed, refused, open (still running) or unknown (lost to a crash)
    count: int = 1  # how many refusals this row stands for
    query: tuple[str, ...] = ()
    address: str = ""
    scrubbed: bool = False
    duration_ms: float | None = None
    approver: str | None = None  # who answered, if it was held for a person
    approval_id: str | None = None
    runtime: str
    isolation: str
    profile: str
    trust: str
    issuer: str
    chain: str
    secret_versions: tuple[Record, ...] = ()  # the name, source and version of each
    detail: Record = field(default_factory=dict)


AUDIT_FIELDS = tuple(each.name for each in fields(AuditRow))


def microseconds(seconds: float) -> int:
    return int(seconds) * 1_000_000 + round(seconds % 1 * 1e6)


def rfc3339(micros: int) -> str:
    return (_EPOCH + timedelta(0, 0, micros)).isoformat("T", "microseconds") + "Z"


def approval_of(detail: Record) -> tuple[str | None, str | None]:
    """Who answered, and the id of what they were shown."""
    if not isinstance(approval := detail.get("approval"), dict):
        return None, None
    by, its = approval.get("by"), approval.get("id")
    return by if isinstance(by, str) else None, its if isinstance(its, str) else None


def audit_rows(home: Path, project: str | None = None) -> Iterator[AuditRow]:
    """Every request in time order, of one project or of all.

    An outcome may come hours after its decision, and a clock may step back. So the join and the
    sort are left to a temporary SQLite file, which keeps memory flat.
    """
    with explained(f"read the audit log in {home}"), closing(sqlite3.connect("")) as db:
        db.executescript(
            "CREATE TABLE contexts (segment, context, record, PRIMARY KEY (segment, context));"
            "CREATE TABLE decisions (time, id, segment, context, record);"
            "CREATE TABLE outcomes (id PRIMARY KEY, record) WITHOUT ROWID"
        )
        running = set()
        for segment, path in enumerate(segment_files(home)):
            if is_alive(home, writer := path.name.partition(".")[0].partition("-")[2]):
                running.add(writer)
            _load(db, segment, path, project)
        for *records, outcome in db.execute(
            "SELECT c.record, d.record, o.record FROM decisions d"
            " JOIN contexts c USING (segment, context) LEFT JOIN outcomes o USING (id)"
            " ORDER BY d.time, d.rowid"
        ):
            context, decision = map(orjson.loads, records)
            try:
                yield _row(context, decision, outcome and orjson.loads(outcome), running)
            except (LookupError, TypeError, ValueError, OverflowError, AttributeError):
                raise _damaged(f"the record of decision {decision['id']!r}") from None


def journal_records(home: Path, *types: str) -> Iterator[Record]:
    """Records of these types as they are stored, such as `forfeit` and `revoke`. Not verified."""
    with explained(f"read the audit log in {home}"):
        for path in segment_files(home):
            yield from (record for record, _ in _read(path) if record["type"] in types)


def segment_files(home: Path) -> list[Path]:
    """Each by the name that it has before it is compressed."""
    try:
        names = {path.name.removesuffix(".zst") for path in (home / "journal").iterdir()}
    except FileNotFoundError:
        return []
    return [home / "journal" / name for name in sorted(names) if name.endswith(".jsonl")]


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        plain = path.open("rb")
    except FileNotFoundError:
        pass
    else:
        with plain:
            yield plain
        return
    import zstandard

    try:
        packed = path.with_name(f"{path.name}.zst").open("rb")
    except FileNotFoundError:  # pruned since it was listed
        yield io.BytesIO()
        return
    try:
        with packed:
            yield io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(packed))
    except zstandard.ZstdError:
        raise _damaged(packed.name) from None


def _read(path: Path) -> Iterator[tuple[Record, bytes]]:
    with _opened(path) as file:
        for number, line in enumerate(lines(file), start=1):
            if not line.endswith(b"\n") or b"\0" in line:
                return  # torn by a crash, or still being written; verify reads no further either
            try:
                record = orjson.loads(line)
                if record["type"] == "segment" and record["v"] > VERSION:
                    raise NewerFormat(str(path), record["v"], VERSION)
            except (ValueError, KeyError, TypeError):
                raise _damaged(f"record {number} of {path}") from None
            yield record, line


def _load(db: sqlite3.Connection, segment: int, path: Path, project: str | None) -> None:
    for record, line in _read(path):
        try:
            match record["type"]:
                case "context" if project in (None, record["project"]):
                    shared = orjson.dumps({key: record[key] for key in CONTEXT})
                    key = segment, record["context"]
                    db.execute("REPLACE INTO contexts VALUES (?,?,?)", (*key, shared))
                case "decision" | "count":
                    values = record["time"], record["id"], segment, record["context"], line
                    db.execute("INSERT INTO decisions VALUES (?,?,?,?,?)", values)
                case "outcome":
                    db.execute("REPLACE INTO outcomes VALUES (?,?)", (record["id"], line))
        except KeyError:
            raise _damaged(f"a record of {path}") from None


def _row(context: Record, decision: Record, outcome: Record | None, running: set[str]) -> AuditRow:
    secrets = [each for each in decision.get("secrets", ()) if each != CLIPPED]
    request = ("protocol", "method", "host", "port", "path", "count")
    detail = decision.get("detail") or {}
    approver, approval_id = approval_of(detail)
    return AuditRow(
        time=rfc3339(microseconds(decision["time"])),
        decision_id=decision["id"],
        query=tuple(decision.get("query", ())),
        secrets=tuple(secret[0] for secret in secrets),
        secret_versions=tuple(
            dict(zip(("name", "source", "version"), secret, strict=False)) for secret in secrets
        ),
        approver=approver,
        approval_id=approval_id,
        detail=detail,
        **context,
        **{key: decision[key] for key in request if key in decision},
        **_ending(decision, outcome, running),
    )


def _ending(decision: Record, outcome: Record | None, running: set[str]) -> Record:
    if decision["code"] or (outcome and outcome.get("refused")):
        code = decision["code"] or (outcome or {}).get("code")
        return {
            "decision": "deny",
            "outcome": "refused",
            "code": code,
            "status": STATUS.get(code or ""),
            "bytes_sent": outcome["sent"] if outcome else 0,
            "bytes_received": outcome["received"] if outcome else 0,
            "address": outcome["address"] if outcome else "",
        }
    if outcome is None:
        state = "open" if decision["id"].partition("-")[0] in running else "unknown"
        unknown = dict.fromkeys(("code", "status", "bytes_sent", "bytes_received"))
        return {"decision": "allow", "outcome": state, **unknown}
    return {
        "decision": "allow",
        "outcome": "failed" if outcome.get("code") else "complete",
        "code": outcome.get("code"),
        "status": outcome["status"],
        "bytes_sent": outcome["sent"],
        "bytes_received": outcome["received"],
        "address": outcome["address"],
        "scrubbed": outcome.get("scrubbed", False),
        "duration_ms": (microseconds(outcome["time"]) - microseconds(decision["time"])) / 1000,
    }


def _damaged(what: str) -> ExeatError:
    return ExeatError(f"{what} is damaged", "run exeat audit verify")
