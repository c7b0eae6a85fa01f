from xml.etree import ElementTree

import pytest

from bench import report
from bench.errors import BenchError
from bench.measures import MEASURES
from bench.results import Figure, Row
from tests.support.programs import ROOT

PAGE = ROOT / "docs/performance.md"


def row(ours, sense, factor, theirs):
    return Row("A & B", "µs", Figure("exeat", ours), Figure("Squid", theirs), sense, factor)


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ((60, "≥", 0.6, 100), "met"),
        ((59, "≥", 0.6, 100), "missed"),
        ((200, "≤", 2, 100), "met"),
        ((201, "≤", 2, 100), "missed"),
        ((5, "≤", 1, -3), "missed"),
        ((-5, "≤", 1, 0), "met"),
        ((5, "≤", None, 1), ""),
    ],
)
def test_verdicts(case, verdict):
    assert row(*case).cells()[-1] == verdict


def test_the_report_replaces_only_what_is_between_the_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Above\n{report.BEGIN}\nstale\n{report.END}\nBelow\n")
    for _ in range(2):
        report.write(page, [row(50, "≤", 1, 100), row(50, "≥", 1, 100), row(5, "≤", 1, 0)], "Here.")
    text = page.read_text()
    assert text.startswith("Above\n") and text.endswith(f"Here.\n\n{report.END}\nBelow\n")
    assert "stale" not in text and text.count("| A & B |") == 3

    svg = ElementTree.parse(tmp_path / "page.svg")
    better, worse = (svg.find(f"{{*}}rect[@class='{name}']") for name in ("met", "missed"))
    assert float(worse.get("x")) + float(worse.get("width")) == float(better.get("x"))
    assert worse.get("width") == better.get("width")


def test_a_page_without_markers_is_left_alone(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Mine\n")
    with pytest.raises(BenchError, match="needs the lines"):
        report.write(page, [], "")
    assert page.read_text() == "Mine\n"


def test_the_manual_has_the_markers_and_every_measure():
    text = PAGE.read_text()
    wanted = [report.BEGIN, report.END, *(f"| `{name}` |" for name in MEASURES)]
    assert [words for words in wanted if words not in text] == []
