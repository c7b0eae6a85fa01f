"""The index's rows as the dictionaries that every listing shows."""

from collections.abc import Sequence
from typing import Any

from orjson import loads

from broker.audit import CONTEXT, approval_of, rfc3339
from broker.search.terms import Row

REQUESTS = (
    f"SELECT r.*, {', '.join(f'c.{name}' for name in CONTEXT)}"
    " FROM search_requests r CROSS JOIN search_contexts c WHERE c.seq = r.context"
)
ACTS = "SELECT * FROM search_acts r WHERE 1 = 1"
_VERSION = ("name", "source", "version")


def request_row(values: Sequence[Any]) -> Row:
    _, time, _, host, _, count, outcome, code, status, sent, received, scrubbed = values[:12]
    address, ended, its, _, protocol, method, port, path, rest = values[12:21]
    agent, task, project, issuer, chain, trust = values[21:27]
    sandbox, launched_by, policy_revision, runtime, isolation, profile = values[27:]
    query, secrets, detail = loads(rest)
    approver, approval_id = approval_of(detail)
    return {
        "time": rfc3339(time),
        "decision_id": its,
        "agent": agent,
        "decision": "deny" if outcome == "refused" else "allow",
        "code": code,
        "method": method,
        "host": host,
        "port": port,
        "path": path,
        "status": status,
        "bytes_sent": sent,
        "bytes_received": received,
        "secrets": [name for name, _, _ in secrets],
        "launched_by": launched_by,
        "task": task,
        "sandbox": sandbox,
        "policy_revision": policy_revision,
        "project": project,
        "protocol": protocol,
        "outcome": outcome,
        "count": count,
        "query": query,
        "address": address,
        "scrubbed": bool(scrubbed),
        "duration_ms": None if ended is None else (ended - time) / 1000,
        "approver": approver,
        "approval_id": approval_id,
        "runtime": runtime,
        "isolation": isolation,
        "profile": profile,
        "trust": trust,
        "issuer": issuer,
        "chain": chain,
        "secret_versions": [dict(zip(_VERSION, each, strict=True)) for each in secrets],
        "detail": detail,
    }


def act_row(values: Sequence[Any]) -> Row:
    _, time, segment, number, act, by, agent, project, issuer, sidecar, detail = values
    return {
        "time": rfc3339(time),
        "id": f"{segment}:{number}",
        "act": act,
        "by": by,
        "agent": agent,
        "project": project,
        "issuer": issuer,
        "sidecar": sidecar,
        "detail": loads(detail),
    }
