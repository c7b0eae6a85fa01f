"""Prove that the audit log is whole. Exits 1 if it is not.

It finds an edited, removed or reordered record, a missing segment and a cut tail. Projects share
one log, so all of it is checked, whatever the configuration. With --bundle it checks what
`exeat audit export` wrote, and needs nothing but the public key.
"""

import argparse
import os
import re
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from broker import keyfiles
from broker.proof.bundles import is_extract
from broker.proof.keyring import PublicKeys
from broker.proof.report import Report
from exeat.cli import options
from exeat.config.document import MAX_BYTES
from exeat.config.model import DEFAULT_FILE
from exeat.progress import shown
from exeat.proving import check_bundle, open_log
from exeat.terminal import counted, note, paint, printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat audit verify
  EXEAT_HOME=/backup/exeat exeat audit verify
  exeat audit verify --index
  exeat audit verify --checkpoint monday.checkpoint
  exeat audit verify --bundle audit.bundle.gz --key log.pub
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--checkpoint", type=Path, metavar="FILE", help="from `exeat audit checkpoint`")
    option("--bundle", type=Path, metavar="FILE", help="check this, in place of the log")
    option("--key", metavar="KEY", help="the bundle's public key: a file, or ed25519:…")
    option("--index", action="store_true", help="also hold the index against the log; slower")
    option("--strict", action="store_true", help="exit 1 for an abandoned journal too")
    options.add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if bool(args.bundle) != bool(args.key):
        hint = "get the key from the log's owner, and not by the way that the bundle came"
        raise ExeatError("--bundle and --key go together", hint)
    if args.bundle and args.index:
        raise ExeatError("a bundle has no index", "leave out --index or --bundle")
    with args.checkpoint.open("rb") if args.checkpoint else nullcontext() as checkpoint:
        if args.bundle:
            report, name = verify_file(args.bundle, _keys(args.key), checkpoint)
        else:
            report, name = _verify_log(args, checkpoint)
    held = " and ".join(f"the {each}" for each in ("checkpoint", "index") if getattr(args, each))
    tell(report, name, held and f", and agrees with {held}")
    return 0 if report.ok and not (args.strict and report.abandoned) else 1


def verify_file(path: Path, keys: PublicKeys, checkpoint: BinaryIO | None) -> tuple[Report, str]:
    """The report, and what to call the bundle."""
    with path.open("rb") as file, shown("Verifying") as progress:
        size = os.fstat(file.fileno()).st_size
        report, bundle = check_bundle(file, size, keys, checkpoint, progress)
    if bundle is None:
        return report, f"bundle {path}"
    when = f"{datetime.fromtimestamp(bundle.opening['iat'], UTC):%Y-%m-%d %H:%M:%S} UTC"
    kind = "extract of some teams' records" if is_extract(bundle) else "bundle"
    return report, f"{kind} {path}, signed {when},"


def tell(report: Report, name: str, more: str = "") -> None:
    for finding in report.notes:
        print(f"{paint('note', 'yellow')} ({printable(finding.kind)}): {printable(str(finding))}")
    for finding in report.problems:
        print(f"{paint('BROKEN', 'red')} ({printable(finding.kind)}): {printable(str(finding))}")
    if report.unlisted:
        print(f"And {report.unlisted:,} more.")
    name = printable(name)
    if {finding.kind for finding in report.problems} == {"bad_index"}:
        print(f"The {name} is whole, but its index gives other answers.")
    elif not report.ok:
        print(f"The {name} is not whole: {counted(len(report.problems), 'problem')}.")
    elif name.startswith("audit log") and not (report.segments or report.pruned):
        print(f"There is no {name} yet, so there was nothing to verify.")
    else:
        size = counted(report.records, "record")
        size += f" in {counted(report.segments, 'segment')}" if report.segments else ""
        size += f", and {report.pruned:,} more pruned on the record" if report.pruned else ""
        print(f"The {name} is whole{more}: {size}.")
    if report.abandoned:
        print(f"Records may be missing from {counted(report.abandoned, 'abandoned journal')}.")


def _verify_log(args: argparse.Namespace, checkpoint: BinaryIO | None) -> tuple[Report, str]:
    try:
        config = options.config_if_any(args)
    except ExeatError:
        if _may_name_a_fleet(args.config or DEFAULT_FILE):  # or the wrong log would be called whole
            raise
        note("the configuration can't be read, so it is passed over")
        config = None
        del args.config
    with open_log(options.broker_from(args, config), config) as log, shown("Verifying") as progress:
        return log.verify(checkpoint, progress, args.index), log.name


def _may_name_a_fleet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(rb"\b(broker|stores)[\"']?\s*:", file.read(MAX_BYTES)))
    return False


def _keys(given: str) -> PublicKeys:
    if given.startswith(keyfiles.PREFIX):
        return PublicKeys(keyfiles.parse_public_keys(os.fsencode(given), "--key"))
    return PublicKeys(keyfiles.read_public_keys(Path(given)))
