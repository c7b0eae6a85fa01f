"""Write the audit log as a bundle, which anybody can verify offline with the public key.

The bundle is checked once it is written. If the log is not whole it is kept, as evidence, and the
command exits 1. An auditor of only some teams gets a signed extract of their records.
"""

import argparse
import shlex
import time
from pathlib import Path

from broker.keyfiles import public_text
from exeat.cli import options
from exeat.cli.verify import tell, verify_file
from exeat.progress import shown
from exeat.proving import open_log, save
from exeat.terminal import printable

EXAMPLES = """\
  exeat audit export
  exeat audit export --output audit.bundle.gz
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: audit-TIME.bundle.gz"
    )
    options.add_broker(parser)


def run(args: argparse.Namespace) -> int:
    path = args.output or Path(time.strftime("audit-%Y%m%dT%H%M%SZ.bundle.gz", time.gmtime()))
    config = options.config_if_any(args)
    with open_log(options.broker_from(args, config), config) as log:
        with shown("Exporting") as progress:
            save(log.bundle(progress), path)
        keys = log.keys()
        public = keys.public()
        report, name = verify_file(path, keys, None)
    tell(report, name)
    if public:
        check = ["exeat", "audit", "verify", "--bundle", str(path), "--key", public_text(public[0])]
        print(f"Anybody can check it with:\n  {printable(shlex.join(check))}")
    return 0 if report.ok else 1
