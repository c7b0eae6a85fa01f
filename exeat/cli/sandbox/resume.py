"""Wake a hibernated sandbox now, so that its next command need not wait."""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from

EXAMPLES = """\
  exeat sandbox resume app
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)


def run(args: argparse.Namespace) -> int:
    sandbox_from(args).resume()
    return 0
