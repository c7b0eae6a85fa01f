"""What every listing command shares: `--format`, and the three formats."""

import argparse
import csv
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple

import orjson

from exeat.terminal import paint, printable
from policies.units import format_size

MAX_CELL = 160  # characters, in a table only
_ROWS_MEASURED = 1000  # at a time, so that a table of any length prints in flat memory
# Where the list separator is a semicolon, a spreadsheet starts a new cell there too.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")

Row = Mapping[str, Any]


class Column(NamedTuple):
    """Of a table. Tables are for people and may change; jsonl and csv are the stable forms."""

    title: str
    text: Callable[[Row], str]
    right: bool = False
    alarming: Callable[[Row], bool] | None = None


PROJECT = Column("PROJECT", lambda row: row["project"])


def size_column(title: str, field: str) -> Column:
    return Column(title, lambda row: "" if row[field] is None else format_size(row[field]), True)


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("table", "jsonl", "csv"),
        default="table",
        type=str.lower,
        help="jsonl and csv have every field and exact numbers (default: table)",
    )


def write(rows: Iterable[Row], form: str, fields: Sequence[str], table: Sequence[Column]) -> int:
    """Stream `rows` to standard output, and return how many there were."""
    return write_batches(batched(rows, _ROWS_MEASURED), form, fields, table)


def write_batches(
    batches: Iterable[Sequence[Row]], form: str, fields: Sequence[str], table: Sequence[Column]
) -> int:
    """Each batch is out before the next is waited for."""
    if form == "table":
        return _write_table(batches, table)
    sheet = csv.writer(sys.stdout, lineterminator="\n")
    if form == "csv":
        sheet.writerow(map(spreadsheet_cell, fields))
    count = 0
    for batch in batches:
        count += len(batch)
        if form == "csv":
            sheet.writerows([spreadsheet_cell(row.get(name)) for name in fields] for row in batch)
        else:
            sys.stdout.write("".join(map(_json_line, batch)))
        sys.stdout.flush()
    return count


def _json_line(row: Row) -> str:
    """In ASCII, so safe on a terminal too."""
    with suppress(TypeError):
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        if line.isascii() and b"\x7f" not in line:
            return line.decode()
    return json.dumps(row, separators=(",", ":")) + "\n"


def spreadsheet_cell(value: Any) -> str | int | float:
    match value:
        case None:
            return ""
        case bool():
            return json.dumps(value)
        case int() | float():
            return value
        case str():
            return _FORMULA.sub(r"\1'", printable(value))
        case list() | tuple() if all(isinstance(item, str) for item in value):
            return spreadsheet_cell(" ".join(value))
    return spreadsheet_cell(json.dumps(value))


def _write_table(batches: Iterable[Sequence[Row]], columns: Sequence[Column]) -> int:
    widths = [len(column.title) for column in columns]
    count = 0
    for batch in filter(None, batches):
        lines = [[_table_cell(column.text(row)) for column in columns] for row in batch]
        for line in lines:
            widths = list(map(max, widths, map(_width, line)))
        if not count:
            titles = (_pad(c.title, c, width) for c, width in zip(columns, widths, strict=True))
            print(paint("  ".join(titles).rstrip(), "bold"))
        for row, line in zip(batch, lines, strict=True):
            cells = []
            for text, column, width in zip(line, columns, widths, strict=True):
                cell = _pad(text, column, width)
                cells.append(
                    paint(cell, "red") if column.alarming and column.alarming(row) else cell
                )
            print("  ".join(cells).rstrip())
        sys.stdout.flush()
        count += len(batch)
    return count


def _table_cell(text: str) -> str:
    text = printable(text) or "-"
    return text if len(text) <= MAX_CELL else text[: MAX_CELL - 3] + "..."


def _pad(text: str, column: Column, width: int) -> str:
    padding = " " * (width - _width(text))
    return padding + text if column.right else text + padding


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
    )
