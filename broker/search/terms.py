"""What the log is asked, and what it answers. Text in an answer may be an agent's: escape it."""

from dataclasses import dataclass
from typing import Any, Literal

from policies.errors import Code, Refusal

MAX_PAGE = 5000
MAX_GROUPS = 100_000
MAX_VALUES = 100  # in one filter

type Row = dict[str, Any]
"""A request, with the keys of `broker.audit.AUDIT_FIELDS`; or an act, with `ACT_FIELDS`."""

ACT_FIELDS = ("time", "id", "act", "by", "agent", "project", "issuer", "sidecar", "detail")
MEASURES = ("requests", "allowed", "denied", "bytes_sent", "bytes_received")
TOTAL_FIELDS = (*MEASURES, "first", "last")

type FindingKind = Literal[
    "placeholder_misuse",
    "foreign_credential",
    "secret_echoed",
    "refusal_burst",
    "new_host",
    "large_upload",
]


class Behind(Refusal):
    """The index has not caught up, so an answer would be partial."""

    def __init__(self) -> None:
        reason = "the index is still catching up with the log"
        super().__init__(Code.JOURNAL_FAILED, reason, "try again shortly", retry_after=5)


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """A request must match each field that is given, in any one of that field's values."""

    since: float | None = None  # seconds since 1970, included
    until: float | None = None  # left out
    agent: tuple[str, ...] = ()  # a name or part of a path; with a leading /, from the root
    descendants: bool = True  # of `agent`
    task: tuple[str, ...] = ()
    sandbox: tuple[str, ...] = ()
    launched_by: tuple[str, ...] = ()
    host: tuple[str, ...] = ()  # name, *.name or name:port
    secret: tuple[str, ...] = ()
    decision: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    method: tuple[str, ...] = ()
    path: tuple[str, ...] = ()  # text that it contains


@dataclass(frozen=True, slots=True)
class Page:
    rows: list[Row]
    cursor: str | None  # for the next call. Paging ends with None; following never does
    restarted: bool = False  # the index was rebuilt since the cursor, so rows may come again


@dataclass(frozen=True, slots=True, kw_only=True)
class LinkSeen:
    """One link of a decision's chain, as it was signed."""

    agent: str
    id: str
    expires_at: str
    place: str | None  # of the rule that matched: `allow[0]`
    rule: dict[str, Any] | None
    grant: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Whole:
    """One decision. Git refs, MCP tools and the reason for a refusal are in `row["detail"]`."""

    row: Row
    links: list[LinkSeen]
    segment: str
    offset: int  # of the decision's line
    sidecar: str  # the identity that shipped it, if any did
    in_journal: bool  # the decision was read again from the journal, and agrees with the index


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    time: str
    kind: FindingKind
    severity: Literal["high", "medium", "low"]
    agent: str
    project: str
    host: str
    count: int
    summary: str
    last: str
    decision_ids: list[str]  # the first few


@dataclass(frozen=True, slots=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True, slots=True)
class Flaw:
    """Records of one segment that could not be indexed."""

    segment: str
    record: int  # the first of them
    count: int
    reason: str
