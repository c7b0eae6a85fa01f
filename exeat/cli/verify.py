"""Prove that the audit log is whole. Exits 1 if it is not.

It finds an edited, removed or reordered record, a missing segment and a cut tail. Projects share
one log, so all of it is checked, whatever the configuration.
"""

import argparse

from broker.verify import verify
from exeat.home import state_home
from exeat.terminal import counted, paint, printable

EXAMPLES = """\
  exeat audit verify
  EXEAT_HOME=/backup/exeat exeat audit verify
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`-c`, which the commands share, is the only option."""


def run(args: argparse.Namespace) -> int:
    home = state_home()
    report = verify(home)
    for finding in report.notes:
        print(f"{paint('note', 'yellow')} ({finding.kind}): {printable(str(finding))}")
    for finding in report.problems:
        print(f"{paint('BROKEN', 'red')} ({finding.kind}): {printable(str(finding))}")
    log = printable(f"audit log in {home}")
    if not report.ok:
        print(f"The {log} is not whole: {counted(len(report.problems), 'problem')}.")
        return 1
    if report.segments:
        size = f"{counted(report.records, 'record')} in {counted(report.segments, 'segment')}"
        print(f"The {log} is whole: {size}.")
    else:
        print(f"There is no {log} yet, so there was nothing to verify.")
    return 0
