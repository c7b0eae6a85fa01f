"""How requests, acts and totals look on a terminal."""

import json
from collections.abc import Sequence

from broker.search.terms import Row
from exeat.cli import listing
from exeat.cli.listing import Column
from policies.hosts import Endpoint

_LONG = ("links", "accounts", "forfeits", "chain")  # of an act's members: left to jsonl


def time_column(title: str = "TIME (UTC)", field: str = "time") -> Column:
    return Column(title, lambda row: (row[field] or "")[:19].replace("T", " "))


def text_column(field: str) -> Column:
    title = field.upper().replace("_", " ")
    return Column(title, lambda row: "" if row[field] is None else str(row[field]))


def number_column(field: str) -> Column:
    return Column(field.upper(), lambda row: f"{row[field]:,}", right=True)


def result(row: listing.Row) -> str:
    words = [row["status"], row["code"]]
    if row["outcome"] in ("open", "unknown"):
        words.append(row["outcome"])
    if row["count"] > 1:
        words.append(f"x{row['count']:,}")
    if row["approver"]:
        answer = "denied" if row["code"] == "approval_denied" else "approved"
        words.append(f"({answer} by {row['approver']})")
    return " ".join(str(word) for word in words if word)


def request(row: listing.Row) -> str:
    usual = {"https": 443, "http": 80}.get(row["protocol"], 0)
    authority = Endpoint(row["host"], row["port"] or usual).authority(usual)
    scheme = "http://" if row["protocol"] == "http" and row["host"] else ""
    return f"{row['method']} {scheme}{authority}{row['path']}".strip()


def plain(value: object) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "; ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shadow_of(row: listing.Row) -> Row:
    remark = row["detail"].get("shadow")
    return remark if isinstance(remark, dict) else {}


def totals(keys: Sequence[str]) -> tuple[Column, ...]:
    return (
        *(time_column() if key == "time" else text_column(key) for key in keys),
        number_column("requests"),
        number_column("denied")._replace(alarming=lambda row: row["denied"] > 0),
        listing.size_column("SENT", "bytes_sent"),
        listing.size_column("RECEIVED", "bytes_received"),
        time_column("LAST (UTC)", "last"),
    )


def _members(row: listing.Row) -> str:
    shown = (each for each in row["detail"].items() if each[0] not in _LONG and each[1])
    return " ".join(f"{name}={plain(value)}" for name, value in shown)


SHADOW = Column("SHADOW", lambda row: plain(shadow_of(row).get("reasons", "")))
REQUESTS = (
    time_column(),
    Column("ID", lambda row: row["decision_id"]),
    Column("AGENT", lambda row: row["agent"]),
    Column("DECISION", lambda row: row["decision"], alarming=lambda row: row["decision"] == "deny"),
    Column("RESULT", result, alarming=lambda row: bool(row["code"])),
    listing.size_column("SENT", "bytes_sent"),
    listing.size_column("RECEIVED", "bytes_received"),
    Column("SECRETS", lambda row: ",".join(row["secrets"])),
    Column("REQUEST", request),  # last, since the agent chose it and it may imitate a column
)
ACTS = (time_column(), *map(text_column, ("act", "by", "agent")), Column("DETAIL", _members))
