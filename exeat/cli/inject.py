"""Put the sidecar into Kubernetes manifests, as the webhook would.

It reads YAML or JSON and writes YAML. Each pod or pod template that has exeat's annotations is
injected, and every other document is passed on as it was. Injecting the output changes nothing.
"""

import argparse
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from exeat.config import load
from exeat.kubernetes.layout import AGENT
from exeat.kubernetes.manifests import inject_stream
from exeat.terminal import note
from policies.errors import ExeatError
from policies.units import format_size

EXAMPLES = """\
  exeat inject job.yaml
  exeat inject -c cluster/exeat.yaml -
"""
MAX_BYTES = 32 * 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="default: standard input"
    )


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    text, count = inject_stream(_read(args.file), config)
    if not count:
        note(f"warning: no pod template has the annotation {AGENT}, so nothing was injected")
    sys.stdout.buffer.write(text.encode())
    return 0


def _read(name: str) -> str:
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ExeatError(f"the manifests are over {format_size(MAX_BYTES)}", "split them")
    try:  # Windows PowerShell's `>` writes UTF-16, which kubectl reads too
        return data.decode("utf-16" if data[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        raise ExeatError(
            "the manifests are not UTF-8 or UTF-16", "convert them, as with iconv"
        ) from None
