"""Convert an OpenShell policy, a list of domains or Squid's dstdomain lists to an exeat.yaml.

The configuration goes to standard output. Each thing that exeat can't express is reported, on
standard error and in its opening comments, with whether the result is wider or narrower for it.
"""

import argparse
import re
import sys
from pathlib import Path

from exeat.config import document
from exeat.config.problems import failure
from exeat.terminal import counted, note
from exeat.toolkit import importing_domains, importing_openshell
from exeat.toolkit.importing import Imported, decoded
from policies.errors import ExeatError
from policies.model import NAME_PATTERN
from policies.units import format_size

EXAMPLES = """\
  exeat policy import sandbox-policy.yaml > exeat.yaml
  exeat policy import --agent builder allowed-domains.txt
  exeat policy import --strict /etc/squid/squid.conf
"""

_OPENSHELL = re.compile(r"""(?m)(^|[{,])\s*["']?(network_policies|filesystem_policy)["']?\s*:""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="- for standard input")
    add("--agent", metavar="NAME", default="imported", help="default: %(default)s")
    add("--strict", action="store_true", help="print no configuration that is wider, and exit 1")


def run(args: argparse.Namespace) -> int:
    if not re.fullmatch(NAME_PATTERN, args.agent):
        raise ExeatError("--agent takes up to 64 letters, digits, dots, hyphens and underscores")
    imported = _convert(args.file, _read(args.file))
    for remark in imported.remarks:
        note(str(remark))
    if not (imported.allow or imported.deny):
        raise ExeatError(
            f"nothing in {args.file} became a rule",
            "give an OpenShell policy with network_policies, or one domain on each line",
        )
    text = imported.configuration(args.agent)
    wider = sum(remark.effect == "wider" for remark in imported.remarks)
    rules = counted(len(imported.allow) + len(imported.deny), "rule")
    note(f"{rules}, WIDER than the source in {counted(wider, 'way')}" if wider else rules)
    if wider and args.strict:
        return 1
    sys.stdout.buffer.write(text.encode())
    return 0


def _read(path: Path) -> bytes:
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(document.MAX_BYTES + 1)
    if len(data) > document.MAX_BYTES:
        raise ExeatError(f"{path} is over {format_size(document.MAX_BYTES)}, the limit")
    return data


def _convert(path: Path, data: bytes) -> Imported:
    if not _OPENSHELL.search(text := decoded(data).replace("\r", "\n")):
        if re.search(r"(?m)^\s*[\w-]+:(\s|$)", text) and path.suffix in (".yaml", ".yml"):
            # Its list items may be anything, such as hosts to deny.
            raise ExeatError(f"{path} is YAML, but has no network_policies as OpenShell's does")
        return importing_domains.convert(decoded(data))
    try:
        root, problems = document.read(data)
    except document.Unreadable as error:
        raise failure(path, [error.problem]) from None
    if problems:
        raise failure(path, problems)
    if not isinstance(root.value, dict):
        raise ExeatError(f"{path} is not an OpenShell policy, which is keys and values")
    return importing_openshell.convert(root.value)
