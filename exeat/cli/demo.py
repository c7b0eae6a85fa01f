"""Show the five promises, through the real product, against servers on this machine.

It needs no account, network or other program, and leaves nothing behind. It exits 1 if a promise
does not hold.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from exeat.demo.stage import Stage
from exeat.demo.story import Story
from exeat.terminal import paint

EXAMPLES = """\
  exeat demo
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="exeat-demo-") as folder, ExitStack() as cleanup:
        story = Story(Stage(Path(folder).resolve(), cleanup))
        story.tell()
    if story.broken:
        print(paint(f"\n{story.broken} of {story.held + story.broken} checks failed.", "red"))
        return 1
    print(paint(f"\nAll {story.held} checks held.", "green"), "Now try your own:\n")
    print("  exeat run --allow example.com -- curl https://example.com")
    print("  exeat init")
    return 0
