"""Write where each segment of the audit log ends now, to keep out of its owner's reach.

`exeat audit verify --checkpoint` then shows if the log was rolled back, or rewritten by somebody
with its key. A checkpoint holds no record.
"""

import argparse
import sys
from pathlib import Path

from exeat.cli import options
from exeat.proving import open_log, save
from exeat.terminal import printable

EXAMPLES = """\
  exeat audit checkpoint --output monday.checkpoint
  exeat audit checkpoint > /mnt/evidence/monday.checkpoint
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="a new file (default: standard output)"
    )
    options.add_broker(parser)


def run(args: argparse.Namespace) -> int:
    config = options.config_if_any(args)
    with open_log(options.broker_from(args, config), config) as log:
        if args.output is None:
            for piece in log.checkpoint():
                sys.stdout.write(piece.decode("ascii", "replace"))
            return 0
        save(log.checkpoint(), args.output)
    print(printable(f"Wrote {args.output}. Keep it where the log's owner can't change it."))
    return 0
