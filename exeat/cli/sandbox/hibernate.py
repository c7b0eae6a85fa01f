"""Stop a sandbox's processes and compute charges, and keep its files. A command wakes it."""

import argparse

from exeat.cli.sandbox.options import add_sandbox, sandbox_from

EXAMPLES = """\
  exeat sandbox hibernate app
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sandbox(parser)


def run(args: argparse.Namespace) -> int:
    sandbox_from(args).hibernate()
    return 0
