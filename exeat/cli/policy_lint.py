"""Find rules that do nothing, or more than they seem to, in the configuration and the team's Rego.

To accept a finding, put `# exeat-lint: ignore RULE` on its line, or on a line of its own above.
Exits 0 with no findings, 1 with any, and 2 if the policy can't be read.
"""

import argparse
from pathlib import Path

from exeat.cli import listing
from exeat.config import load
from exeat.terminal import counted, note, paint, printable
from exeat.toolkit.findings import Check, unsilenced
from exeat.toolkit.lint_grants import lint_grants
from exeat.toolkit.lint_rego import lint_rego
from exeat.toolkit.sources import local_sources

EXAMPLES = """\
  exeat policy lint
  exeat policy lint --ignore open-host --format jsonl
  exeat policy lint -c production.yaml --rego ./org-policy
"""

FIELDS = ("file", "line", "rule", "message", "fix")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rego", action="append", type=Path, metavar="PATH", help="in place of policy.rego"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=[check.value for check in Check],
        metavar="RULE",
        help=f"one of {', '.join(Check)}",
    )
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    config = load(args.config)
    policy = config.policy
    found = list(lint_grants(config))
    for source in policy.sources:
        if paths := (args.rego if source is policy else None) or local_sources(source):
            found += lint_rego(paths, embedded=not (policy.opa_url and source is policy))
        elif source.given or policy.opa_url:
            note("Rego in a bundle or a server is not linted; name its sources with --rego PATH")
    findings = [each for each in unsilenced(found) if each.check not in args.ignore]

    if args.format == "table":
        for place, check, message, fix in findings:
            print(f"{printable(str(place))}: {paint(check, 'yellow')}: {printable(message)}")
            print(f"  fix: {printable(fix)}")
        print(counted(len(findings), "finding") if findings else paint("no findings", "green"))
    else:
        rows = ((str(place.file), place.line, *rest) for place, *rest in findings)
        listing.write(
            (dict(zip(FIELDS, row, strict=True)) for row in rows), args.format, FIELDS, ()
        )
    return int(bool(findings))
