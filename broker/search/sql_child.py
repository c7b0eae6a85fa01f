"""Runs one query that a user wrote, in a process of its own, with only the standard library.

SQLite can't be interrupted inside a function, nor held to a size for one connection. A process
can be, so a query costs the broker nothing that it can't get back.
"""

import json
import resource
import secrets
import sqlite3
import sys
from typing import Any

MAX_MEMORY = 2**30
MAX_SCRATCH = 4 * 2**30  # of one temporary file, as for a sort
MAX_VALUE = 8 * 2**20
_HARMLESS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer")


def answer(order: dict[str, Any]) -> dict[str, Any]:
    db = sqlite3.connect(order["uri"], uri=True, isolation_level=None)
    for name in ("json_each", "json_tree"):  # their first use reads the schema, which is refused
        db.execute(f"SELECT * FROM {name}('[]')").fetchall()
    db.execute("BEGIN")
    for statement, values in order["setup"]:
        db.execute(statement, values)
    # The authorizer is told which view reads a table, but a WITH clause can take any view's name.
    secret = f"v{secrets.token_hex(16)}"
    for name, query in order["views"].items():
        db.execute(f"CREATE TEMP VIEW {secret}{name} AS {query}")
        db.execute(f"CREATE TEMP VIEW {name} AS SELECT * FROM {secret}{name}")
    tables = "SELECT name FROM sqlite_schema UNION SELECT name FROM sqlite_temp_schema"
    stored = {name for (name,) in db.execute(tables)}
    public = {"json_each", "json_tree", *order["views"], *(secret + n for n in order["views"])}

    def authorize(action: int, table: Any, name: Any, schema: Any, view: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            table = table.lower()
            # With no column and no schema, it may be one of the query's own WITH clauses.
            own = not (
                name
                or schema
                or table in stored
                or table.startswith(("sqlite_", "pragma_", "dbstat"))
            )
            allowed = table in public or own or (view or "").startswith(secret)
        elif action == sqlite3.SQLITE_FUNCTION:
            allowed = name.lower() not in _REFUSED_FUNCTIONS
        else:
            allowed = action in _HARMLESS
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    db.execute("PRAGMA query_only = ON")
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE)
    db.set_authorizer(authorize)
    cursor = db.execute(order["query"])
    rows: list[list[Any]] = []
    room = order["bytes"]
    for row in cursor:
        rows.append([_plain(value) for value in row])
        room -= len(json.dumps(rows[-1]))
        if len(rows) > order["rows"] or room < 0:
            return {"over": True}
    return {"columns": [each[0] for each in cursor.description or ()], "rows": rows}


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
