"""Users' own SQL: three views in SQLite's dialect, on one machine and in a fleet alike.

It runs on a file that holds only what the asker may see: SQLite's authorizer can't keep a query to
some rows, and PostgreSQL holds the broker's other tables. So for a team, or on a fleet, those rows
are first copied to a temporary file.
"""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from broker.audit import CONTEXT
from broker.scope import Scope
from broker.search.conditions import every, of_acts, of_contexts, of_requests, of_time
from broker.search.schema import Database
from broker.search.sqlite import SqliteIndex
from broker.search.terms import Filter, Table
from policies.errors import ExeatError

SECONDS, MAX_SECONDS = 30, 300
MAX_QUERY = 64 * 1024
MAX_ROWS = 100_000
MAX_BYTES = 32 * 2**20
MAX_COPIED = 1_000_000

_TIME = (
    "strftime('%Y-%m-%dT%H:%M:%S', r.time / 1000000, 'unixepoch')"
    " || printf('.%06dZ', r.time % 1000000) AS time, r.time / 1e6 AS epoch"
)
_DECISION = "CASE WHEN r.outcome = 'refused' THEN 'deny' ELSE 'allow' END AS decision"
_OF_PROJECT = "coalesce(project = (SELECT project FROM asked), 1)"
_REQUESTS = f"""
    SELECT {_TIME}, r.id AS decision_id, {", ".join(f"c.{name}" for name in CONTEXT)}, {_DECISION},
        r.code, r.outcome, r.count, r.protocol, r.method, r.host, r.port, r.path, r.status,
        r.sent AS bytes_sent, r.received AS bytes_received, r.address, r.secrets, r.scrubbed,
        (r.ended - r.time) / 1e3 AS duration_ms, json_extract(r.rest, '$[0]') AS query,
        json_extract(r.rest, '$[2].approval.by') AS approver,
        json_extract(r.rest, '$[2].approval.id') AS approval_id,
        json_extract(r.rest, '$[2]') AS detail
    FROM search_requests r CROSS JOIN search_contexts c WHERE c.seq = r.context AND {_OF_PROJECT}"""
_SECRET_USES = f"""
    SELECT {_TIME}, r.id AS decision_id, json_extract(s.value, '$[0]') AS secret,
        json_extract(s.value, '$[1]') AS source, json_extract(s.value, '$[2]') AS version,
        c.agent, c.project, c.launched_by, r.host, {_DECISION}
    FROM search_requests r CROSS JOIN search_contexts c CROSS JOIN json_each(r.rest, '$[1]') s
    WHERE c.seq = r.context AND r.secrets <> '[]' AND {_OF_PROJECT}"""
_ACTS = f"""
    SELECT {_TIME}, r.segment || ':' || r.number AS id, r.act, r.actor, r.agent, r.project,
        r.issuer, r.sidecar, r.detail
    FROM search_acts r WHERE {_OF_PROJECT}"""
_VIEWS = {"requests": _REQUESTS, "secret_uses": _SECRET_USES, "acts": _ACTS}
_ONLY_READS = "only one SELECT can be run, on the views requests, secret_uses and acts"


def run_sql(index: Database, scope: Scope, query: str, window: Filter, seconds: float) -> Table:
    if len(query) > MAX_QUERY:
        raise ExeatError(f"the query has over {MAX_QUERY:,} characters")
    if not 0 < seconds <= MAX_SECONDS:
        raise ExeatError(f"a query may be given up to {MAX_SECONDS} seconds")
    if index.file and scope.roots is None:
        return _run(index.file, scope, query, window, seconds)
    with closing(SqliteIndex()) as copy:
        _copy(index, copy, scope, window)
        return run_sql(copy, Scope(scope.project), query, window, seconds)


def _copy(index: Database, copy: Database, scope: Scope, window: Filter) -> None:
    wanted = {
        "search_requests": of_requests(scope, window),
        "search_contexts": of_contexts(scope),
        "search_acts": of_acts(scope, window),
    }
    with index.reading() as source, copy.writing(None) as target:
        sql, values = wanted["search_requests"]
        some = f"SELECT 1 FROM search_requests r WHERE {sql} LIMIT {MAX_COPIED + 1}"
        if source.run(f"SELECT count(*) FROM ({some}) x", values)[0][0] > MAX_COPIED:
            reason = f"here, SQL runs on at most {MAX_COPIED:,} requests"
            raise ExeatError(reason, "narrow it with --since and --until, or use --group-by")
        for table, (sql, values) in wanted.items():
            target.insert(table, source.stream(f"SELECT * FROM {table} r WHERE {sql}", values))


def _run(file: Path, scope: Scope, query: str, window: Filter, seconds: float) -> Table:
    within = every(of_time("r.time", window)).sql
    order = {
        "uri": f"{file.as_uri()}?mode=ro",
        "project": scope.project and scope.project.encode(errors="backslashreplace").decode(),
        "views": {name: f"{view} AND {within}" for name, view in _VIEWS.items()},
        "query": query,
        "rows": MAX_ROWS,
        "bytes": MAX_BYTES,
        "seconds": seconds,
    }
    try:
        done = subprocess.run(
            [sys.executable, "-IS", Path(__file__).with_name("sql_child.py")],
            input=json.dumps(order).encode(),
            capture_output=True,
            timeout=seconds,
            env={
                name: os.environ[name]
                for name in ("TMPDIR", "LD_LIBRARY_PATH")
                if name in os.environ
            },
        )
    except subprocess.TimeoutExpired:
        hint = "narrow it with --since, or give it longer with --timeout"
        raise ExeatError(f"the query was stopped after {seconds:g} s", hint) from None
    if done.returncode:
        raise ExeatError("the query was stopped at a limit on its memory or disk", "narrow it")
    answer = json.loads(done.stdout)
    if "over" in answer:
        reason = f"the answer is over {MAX_ROWS:,} rows or {MAX_BYTES >> 20} MiB"
        raise ExeatError(reason, "add a LIMIT, or list requests with `exeat audit`")
    if "error" in answer:
        raise ExeatError(f"the query failed: {answer['error']}", _ONLY_READS)
    if not answer["columns"]:
        raise ExeatError("the query is empty", _ONLY_READS)
    return Table(**answer)
