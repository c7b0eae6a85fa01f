"""Compress the audit log's old segments, and remove those past their retention, on the record.

What remains can still be verified. A segment that fails its check is kept, and the command exits 1.
Projects share one log, so this prunes the records of all of them.
"""

import argparse

from broker.proof.work import PruneOrder
from exeat.cli import options
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.progress import shown
from exeat.proving import open_log
from exeat.terminal import counted, paint, printable
from exeat.trust import require_trusted
from policies.units import format_size

EXAMPLES = """\
  exeat audit prune
  exeat audit prune --older-than 400d --dry-run
  exeat audit prune --compress-after 0s
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, age = parser.add_argument, options.duration
    option("--older-than", type=age, metavar="AGE", help="default: retention.keep, else none go")
    option("--compress-after", type=age, metavar="AGE", help="default: the configuration's, or 1d")
    option("--dry-run", action="store_true", help="say what would be removed, and change nothing")
    options.add_broker(parser)


def run(args: argparse.Namespace) -> int:
    order = PruneOrder(
        older_than=args.older_than, compress_after=args.compress_after, dry_run=args.dry_run
    )
    config = options.config_if_any(args)
    client = options.broker_from(args, config)
    if config and not client:  # or an agent could shorten `retention.keep`, and erase its tracks
        require_trusted(config, state_home(), config.named)
    with open_log(client, config) as log, shown("Pruning") as progress:
        done = log.prune(order, launched_by(), progress)
    for finding in done.problems:
        print(f"{paint('KEPT', 'red')} ({printable(finding.kind)}): {printable(str(finding))}")
    name = printable(log.name)
    if done.pruned:
        size = f"{counted(done.records, 'record')} in {counted(done.pruned, 'segment')}"
        print(f"{'Would remove' if args.dry_run else 'Removed'} {size} from the {name}.")
    else:
        print(f"Nothing in the {name} is due to be removed.")
    if done.held:
        why = "a request is still open, or an earlier segment stays"
        if done.awaited_by:
            why = f"not yet forwarded to {printable(', '.join(done.awaited_by))}"
        print(f"Held back {counted(done.held, 'segment')}: {why}.")
    if done.compressed:
        saved = format_size(done.saved)
        print(f"Compressed {counted(done.compressed, 'segment')}, which saved {saved}.")
    return 1 if done.problems else 0
