"""Throw the log's index away, and build it anew from the journal.

Do this when `exeat audit verify --index` finds that it was changed. One that is missing, damaged or
of another version is built anew without asking.
"""

import argparse

from broker.scope import Scope
from broker.search.terms import Filter
from exeat.auditing.asking import asked
from exeat.cli import options
from exeat.terminal import counted

EXAMPLES = """\
  exeat audit verify
  exeat audit reindex
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_broker(parser)
    parser.set_defaults(project=None, all_projects=False)


def run(args: argparse.Namespace) -> int:
    with asked(args, anew=True) as source:
        [total] = source.log.totals(Scope(), Filter(), ())
        print(f"the index was built anew, and holds {counted(total['requests'], 'request')}")
    return 0
