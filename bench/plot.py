"""The plot: one bar for each comparison, from parity to how many times better exeat is."""

import math
from collections.abc import Sequence
from html import escape

from bench.results import Row, times

WIDTH, LEFT, RIGHT, TOP, STEP = 860, 360, 720, 84, 28

# It paints its own background, so that it reads even where the page's theme is not the system's.
_COLOURS = {  # light, dark
    "paper": ("#ffffff", "#0d1117"),
    "ink": ("#1f2328", "#e6edf3"),
    "dim": ("#59636e", "#9198a1"),
    "rule": ("#d8dee4", "#30363d"),
    "met": ("#2f7ed8", "#388bfd"),
    "missed": ("#c8640a", "#db7f26"),
}


def plot(rows: Sequence[Row]) -> str:
    bars = [
        (row, _better(row, row.ratio), _better(row, row.factor))
        for row in rows
        if row.plotted and row.ratio and row.factor
    ]
    powers = [math.log2(value) for _, *values in bars for value in values]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + STEP * len(bars)

    def x(value: float) -> float:
        return round(LEFT + (math.log2(value) - low) / (high - low) * (RIGHT - LEFT), 1)

    key = "Right of the line, exeat is faster or smaller. A diamond marks the target. Log scale."
    parts = [
        f'<rect class="paper" width="{WIDTH}" height="{bottom + 40}" rx="6"/>',
        '<text class="ink title" x="20" y="32">How many times better exeat is</text>',
        f'<text class="dim" x="20" y="54">{key}</text>',
    ]
    for power in range(low, high + 1):
        at, colour = x(2.0**power), "rule" if power else "dim"
        tick = times(2**power) if power >= 0 else f"1/{2**-power}"
        parts += [
            f'<rect class="{colour}" x="{at - 0.5}" y="{TOP - 6}" width="1" '
            f'height="{bottom - TOP + 10}"/>',
            f'<text class="dim" x="{at}" y="{bottom + 22}" text-anchor="middle">{tick}</text>',
        ]
    for index, (row, value, target) in enumerate(bars):
        y, (start, end) = TOP + STEP * index + STEP // 2, sorted((x(1), x(value)))
        parts += [
            f'<text class="ink" x="20" y="{y + 4}">{escape(row.label)} '
            f'<tspan class="dim">vs {escape(row.theirs.name)}</tspan></text>',
            f'<rect class="{row.verdict}" x="{start}" y="{y - 8}" '
            f'width="{max(end - start, 1):.1f}" height="16"/>',
            f'<path class="ink" d="M{x(target)} {y - 5}l5 5-5 5-5-5z"/>',
            f'<text class="ink" x="{RIGHT + 64}" y="{y + 4}" text-anchor="end">'
            f"{times(value, 2)}</text>",
            f'<text class="{row.verdict}" x="{RIGHT + 74}" y="{y + 4}">{row.verdict}</text>',
        ]
    size = f'viewBox="0 0 {WIDTH} {bottom + 40}" width="{WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    title = "<title>exeat beside Squid, mitmdump and no proxy</title>"
    return "\n".join([head, title, f"<style>{_style()}</style>", *parts, "</svg>\n"])


def _better(row: Row, ratio: float) -> float:
    return ratio if row.sense == "≥" else 1 / ratio


def _style() -> str:
    light, dark = (
        " ".join(f".{name} {{ fill: {pair[theme]}; }}" for name, pair in _COLOURS.items())
        for theme in (0, 1)
    )
    fonts = "text { font-family: sans-serif; font-size: 13px; } .title { font-size: 17px; }"
    return f"\n{fonts}\n{light}\n@media (prefers-color-scheme: dark) {{ {dark} }}\n"
