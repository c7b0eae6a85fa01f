import csv
import io
import json

import pytest

from exeat.cli.listing import MAX_CELL, Column, write

FIELDS = ["path", "bytes"]
TABLE = [
    Column("PATH", lambda row: row["path"]),
    Column("BYTES", lambda row: str(row["bytes"]), right=True),
]


@pytest.fixture
def listed(capsys):
    def listed(form, *paths, size=2**62 + 1):
        count = write(({"path": path, "bytes": size} for path in paths), form, FIELDS, TABLE)
        assert count == len(paths)
        return capsys.readouterr().out

    return listed


def test_a_table_lines_up_wide_characters(listed):
    assert listed("table", "/\u65e5\u672c", "/a", size=7).splitlines() == [
        "PATH   BYTES",
        "/\u65e5\u672c      7",
        "/a         7",
    ]


@pytest.mark.parametrize("form", ["table", "csv", "jsonl"])
@pytest.mark.parametrize("hostile", ["\x1b[2J", "\r", "\n", "\x9b", "\x7f", "\u202e", "\ud800"])
def test_chosen_text_can_not_drive_a_terminal(listed, form, hostile):
    *_, line, end = listed(form, f"/a{hostile}b").split("\n")
    assert line.isprintable()
    assert "/a\\" in line
    assert end == ""


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "/a;=1"])
@pytest.mark.parametrize("separator", [",", ";"])
def test_chosen_text_is_no_formula(listed, formula, separator):
    for row in csv.reader(io.StringIO(listed("csv", formula)), delimiter=separator):
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in row)


def test_numbers_are_exact_and_jsonl_loses_nothing(listed):
    assert json.loads(listed("jsonl", "=\x1b")) == {"path": "=\x1b", "bytes": 2**62 + 1}
    assert listed("csv", "/a") == f"path,bytes\n/a,{2**62 + 1}\n"


def test_only_a_table_shortens(listed):
    long = "/" + "x" * 1000
    assert len(listed("table", long, size=1).splitlines()[1]) == MAX_CELL + len("  BYTES")
    assert long in listed("csv", long)


def test_an_empty_csv_still_has_its_header(listed):
    assert (listed("csv"), listed("jsonl"), listed("table")) == ("path,bytes\n", "", "")


@pytest.mark.parametrize("form", ["table", "csv", "jsonl"])
def test_rows_are_printed_before_the_last_is_read(capsys, form):
    def rows():
        yield from [{"path": "/early", "bytes": 1}] * 2500
        assert "/early" in capsys.readouterr().out

    assert write(rows(), form, FIELDS, TABLE) == 2500
