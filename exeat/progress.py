"""One line on a terminal's standard error that says how far long work has come."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from policies.units import format_size

DELAY = 0.5  # seconds before anything is shown, so that short work shows nothing
EVERY = 0.1


@contextmanager
def shown(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Call what it gives with the bytes done, and of how many: 0 if that is not known."""
    watched = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    due, drawn = time.monotonic() + DELAY, False

    def progress(done: int, total: int) -> None:
        nonlocal due, drawn
        if watched and time.monotonic() >= due:
            due, drawn = time.monotonic() + EVERY, True
            share = f" of {format_size(total)} ({min(done / total, 1):.0%})" if total else ""
            print(
                f"\r\x1b[K{doing}: {format_size(done)}{share}", end="", file=sys.stderr, flush=True
            )

    try:
        yield progress
    finally:
        if drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
