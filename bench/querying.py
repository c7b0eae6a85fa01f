"""`exeat audit` beside DuckDB scanning the same journal as JSON Lines.

    python -m bench.querying [--proving] [RECORDS ...]

Both are timed as whole commands, on a warm page cache, and their answers must agree.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import proving
from bench.errors import BenchError
from bench.journals import fill
from bench.processes import ROOT

SIZES = (1_000_000, 10_000_000)
RUNS = 3  # of each command, for the median; DuckDB has one where that takes over `LONG` seconds
LONG = 3.0
WEEK = 7 * 86400

# It is told the columns, so that it neither samples the files nor builds what it does not need.
_DUCKDB = """
import duckdb, json, sys, time
db = duckdb.connect()
db.execute("SET enable_progress_bar = false")
start = time.perf_counter()
db.execute(f'''CREATE VIEW log AS SELECT * FROM read_json('{sys.argv[1]}/journal/*.jsonl',
    format = 'newline_delimited', filename = true, columns = {{type: 'TEXT', time: 'DOUBLE',
    id: 'TEXT', context: 'BIGINT', agent: 'TEXT', launched_by: 'TEXT', code: 'TEXT', host: 'TEXT',
    secrets: 'TEXT[][]', sent: 'BIGINT'}})''')
rows = db.execute(sys.argv[2]).fetchall()
print(json.dumps([time.perf_counter() - start, rows]))
"""
# The peak is read from /proc, since getrusage would start from that of the process that forked.
_REINDEX = """
import re
from exeat.cli import main
main(["audit", "reindex"])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class Question(NamedTuple):
    label: str
    options: str  # of `exeat audit`
    fields: tuple[str, ...]  # of its rows, to set against DuckDB's columns
    sql: str  # each scans the files once


def questions(since: int) -> Iterator[Question]:
    yield Question(
        "Who used one secret last week, launched by whom",
        f"--secret deploy --since @{since} --group-by agent,launched_by",
        ("agent", "launched_by", "requests"),
        f"""WITH few AS MATERIALIZED (
                SELECT type, filename, context, agent, launched_by FROM log WHERE type = 'context'
                OR (time >= {since} AND list_contains([s[1] FOR s IN secrets], 'deploy')))
            SELECT c.agent, c.launched_by, count(*) FROM few d JOIN few c USING (filename, context)
            WHERE d.type = 'decision' AND c.type = 'context' GROUP BY ALL""",
    )
    yield Question(
        "Who sent the most bytes last week, and where",
        f"--since @{since} --decision allow --group-by agent,host",
        ("agent", "host", "bytes_sent"),
        f"""WITH few AS MATERIALIZED (
                SELECT type, filename, context, agent, id, host, sent FROM log
                WHERE type = 'context' OR (time >= {since} AND code IS NULL))
            SELECT c.agent, d.host, sum(o.sent) FROM few d
            JOIN few c ON c.type = 'context' AND (c.filename, c.context) = (d.filename, d.context)
            JOIN few o ON o.type = 'outcome' AND o.id = d.id
            WHERE d.type = 'decision' GROUP BY ALL""",
    )
    yield Question(
        "What was refused, over all time",
        "--decision deny --group-by host,code",
        ("host", "code", "requests"),
        "SELECT host, code, count(*) FROM log WHERE code IS NOT NULL GROUP BY ALL",
    )
    yield Question(
        "Every request to one host, over all time",
        "--host paste.example",
        ("decision_id",),
        "SELECT id FROM log WHERE host = 'paste.example'",
    )


def measure(folder: Path, records: int, end: int) -> Iterator[str]:
    """Of the log in `folder`, whose last record is at about `end`."""
    home, start = folder / "state", time.perf_counter()
    kibibytes = int(_output(folder, "-c", _REINDEX).split()[-1])
    yield (
        f"{records:,} records, {_megabytes(home / 'journal'):,.0f} MB. The index took"
        f" {time.perf_counter() - start:.1f} s and {kibibytes * 1024 / 1e6:.0f} MB of memory"
        f" to build, and holds {_megabytes(home / 'index'):,.0f} MB.\n"
    )
    yield "| Question | Rows | exeat | DuckDB | Of which its query | Ratio | Result |"
    yield "|---|---|---|---|---|---|---|"
    for question in questions(end - WEEK):
        words = ("-m", "exeat", "audit", "--format", "jsonl", *question.options.split())
        ours, lines = _timed(folder, words, RUNS)
        theirs, told = _timed(folder, ("-c", _DUCKDB, str(home), question.sql), RUNS, LONG)
        scan, expected = json.loads(told)
        rows = [[row[name] for name in question.fields] for row in _parsed(lines)]
        if not rows or sorted(rows) != sorted(expected):
            raise BenchError(f"{question.label}: {len(rows)} rows differ from {len(expected)}")
        yield (
            f"| {question.label} | {len(rows):,} | {ours:.2f} s | {theirs:.2f} s | {scan:.2f} s"
            f" | {ours / theirs:.2f} | {'met' if ours <= theirs else 'missed'} |"
        )
    yield ""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.querying", description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, metavar="RECORDS")
    parser.add_argument(
        "--proving", action="store_true", help="and bench.proving, on the same logs"
    )
    args, proofs = parser.parse_args(argv), []
    for size in sorted(args.sizes):
        with tempfile.TemporaryDirectory(prefix="exeat-bench-") as name:
            folder, end = Path(name), int(time.time())
            records = fill(folder / "state", size, end=end)
            for line in measure(folder, records, end):
                print(line, flush=True)
            if args.proving:
                proofs.append(proving.measure(folder, records))
    return 1 if proofs and not proving.report(proofs) else 0


def _timed(
    folder: Path, words: Sequence[str], runs: int, long: float = float("inf")
) -> tuple[float, str]:
    times: list[float] = []
    while len(times) < runs and not (times and times[0] > long):
        start = time.perf_counter()
        output = _output(folder, *words)
        times.append(time.perf_counter() - start)
    return statistics.median(times), output


def _output(folder: Path, *words: str) -> str:
    env = {"PYTHONPATH": str(ROOT), "EXEAT_HOME": str(folder / "state"), "HOME": str(folder)}
    done = subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=env | {"PATH": os.defpath},
        capture_output=True,
        text=True,
        timeout=3600,
    )
    if done.returncode:
        raise BenchError(f"a command failed:\n{done.stderr}")
    return done.stdout


def _parsed(lines: str) -> Iterator[Any]:
    return map(json.loads, lines.splitlines())


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


if __name__ == "__main__":
    sys.exit(main())
