"""Runs one query that a user wrote, in a process of its own, with only the standard library.

SQLite can't be interrupted inside a function, nor held to a size for one connection. A process
can be, so a query costs the broker nothing that it can't get back.
"""

import json
import resource
import sqlite3
import sys
from typing import Any

MAX_MEMORY = 2**30
MAX_SCRATCH = 4 * 2**30  # of one temporary file, as for a sort
MAX_VALUE = 8 * 2**20
_HARMLESS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer")


def answer(order: dict[str, Any]) -> dict[str, Any]:
    db = sqlite3.connect(order["uri"], uri=True, isolation_level=None)
    for name in ("json_each", "json_tree"):  # a first use counts as a change of the schema
        db.execute(f"SELECT * FROM {name}('[]')").fetchall()
    db.execute("CREATE TEMP TABLE asked AS SELECT ? AS project", (order["project"],))
    for name, query in order["views"].items():
        db.execute(f"CREATE TEMP VIEW {name} AS {query}")
    db.execute("PRAGMA query_only = ON")
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE)
    db.set_authorizer(_authorize)
    cursor = db.execute(order["query"])
    rows: list[list[Any]] = []
    room = order["bytes"]
    for row in cursor:
        rows.append([_plain(value) for value in row])
        room -= len(json.dumps(rows[-1]))
        if len(rows) > order["rows"] or room < 0:
            return {"over": True}
    return {"columns": [each[0] for each in cursor.description or ()], "rows": rows}


def _authorize(action: int, _: str | None, name: str | None, *where: str | None) -> int:
    called = action == sqlite3.SQLITE_FUNCTION and str(name).lower() not in _REFUSED_FUNCTIONS
    return sqlite3.SQLITE_OK if called or action in _HARMLESS else sqlite3.SQLITE_DENY


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if value in (float("inf"), float("-inf")) else value


def main() -> None:
    order = json.load(sys.stdin)
    for kind, most in (
        (resource.RLIMIT_AS, MAX_MEMORY),
        (resource.RLIMIT_FSIZE, MAX_SCRATCH),
        (resource.RLIMIT_CPU, int(order["seconds"]) + 2),  # should its parent die first
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard < 0 else min(most, hard), hard))
    try:
        result = answer(order)
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        result = {"error": str(error)}
    except MemoryError:
        result = {"error": f"it needs over {MAX_MEMORY >> 20:,} MiB of memory"}
    json.dump(result, sys.stdout)


if __name__ == "__main__":
    main()
