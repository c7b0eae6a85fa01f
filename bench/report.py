"""The results as text for a terminal, and as the table and plot of docs/performance.md."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from bench.errors import BenchError
from bench.plot import plot
from bench.processes import output_of, program
from bench.results import HEADINGS, Row

BEGIN, END = "<!-- bench: begin -->", "<!-- bench: end -->"
_WIDTHS = (41, 25, 35, 7, 7, 6)


def line(cells: Sequence[str]) -> str:
    return " ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True)).rstrip()


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release().partition('-')[0]}; exeat {version('exeat')} on Python "
        f"{platform.python_version()}, Squid {_version('squid', '-v')}, mitmdump "
        f"{version('mitmproxy')}, nginx {_version('nginx', '-v')}, curl {_version('curl', '-V')}"
    )


def write(page: Path, rows: Sequence[Row], caption: str) -> None:
    """Replace what lies between the page's markers, and put the plot beside the page."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchError(f"{page} needs the lines {BEGIN} and {END}")
    picture = page.with_suffix(".svg")
    picture.write_text(plot(rows))
    table = [HEADINGS, ["---"] * len(HEADINGS), *(row.cells() for row in rows)]
    blocks = [
        f"![How many times better exeat is, for the comparisons in the table]({picture.name})",
        "\n".join(f"| {' | '.join(cells)} |" for cells in table),
        caption,
    ]
    page.write_text("\n\n".join([before + BEGIN, *blocks, END + after]))


def _version(name: str, flag: str) -> str:
    found = re.search(r"\d+(\.\d+)+", output_of([program(name), flag]))
    return found[0] if found else "of an unknown version"
