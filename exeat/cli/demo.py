"""Show the five promises, through the real product, against servers on this machine.

It needs no account, network or other program, and exits 1 if a promise does not hold. Its log is
kept apart from yours, for `exeat console --demo`.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from exeat.demo.errands import run_errands
from exeat.demo.keeping import keep
from exeat.demo.stage import Agent, Stage
from exeat.demo.story import Story
from exeat.terminal import note, paint
from policies.errors import ExeatError

EXAMPLES = """\
  exeat demo
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="exeat-demo-") as folder, ExitStack() as cleanup:
        stage = Stage(Path(folder).resolve(), cleanup)
        story, triage = Story(stage), Agent(stage, "triage")
        story.tell()
        kept = not story.broken and _leave_a_log(stage, triage)
    if story.broken:
        print(paint(f"\n{story.broken} of {story.held + story.broken} checks failed.", "red"))
        return 1
    print(paint(f"\nAll {story.held} checks held.", "green"), end=" ")
    if kept:
        print("See them in a browser, with a third agent that misbehaved:\n")
        print("  exeat console --demo\n")
    print("Now try your own:\n")
    print("  exeat run --allow example.com -- curl https://example.com")
    print("  exeat init")
    return 0


def _leave_a_log(stage: Stage, triage: Agent) -> bool:
    try:
        run_errands(stage, triage)
        keep(stage.workspace, stage.home)
    except (ExeatError, OSError) as error:
        note(f"the demo's log was not kept: {error}")
        return False
    return True
