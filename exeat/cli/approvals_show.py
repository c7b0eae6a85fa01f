"""Show one waiting request whole, with its query and the start of its body.

The agent wrote the request. Invisible characters are shown as escapes, and each line of the body
starts with a bar.
"""

import argparse
import base64
import json

from broker.approvals import Case
from exeat.cli.approvals import row_of
from exeat.cli.options import add_broker, office_from
from exeat.terminal import counted, paint, printable

EXAMPLES = """\
  exeat approvals show 3f9c1a7be204
  exeat approvals show 3f9c1a7be204 --format jsonl | jq -r .body_base64 | base64 -d > body
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `exeat approvals` lists it")
    parser.add_argument("--format", choices=("table", "jsonl"), default="table", type=str.lower)
    add_broker(parser)
    parser.set_defaults(project=None, all_projects=True)


def run(args: argparse.Namespace) -> int:
    with office_from(args) as office:
        case = office.case(args.id)
    row = row_of(case)
    if args.format == "jsonl":
        body = {"body_base64": base64.b64encode(case.body).decode()}
        more = {"query": case.query, **body, "body_is_whole": case.body_is_whole}
        print(json.dumps({**row, **more}, separators=(",", ":")))
        return 0
    approver = f" by {case.answered_by}" if case.answered_by else ""
    facts = {
        "id": case.id,
        "state": f"{case.state}{approver}, until {row['expires']}",
        "agent": f"{case.agent} in {case.project}",
        "sandbox": f"{case.sandbox}, launched by {case.launched_by}",
        "held by": "; ".join(case.asks),
        "secrets": ", ".join(case.secrets) or "none",
        "summary": case.summary,
        "request": f"{case.method} {case.url}{'?' if case.query else ''}{case.query}",
        "body": _about_the_body(case),
    }
    for label, text in facts.items():
        print(paint(f"{label:<8}", "bold"), printable(text))
    if case.body:
        for line in case.body.decode(errors="backslashreplace").removesuffix("\n").split("\n"):
            print(f"  | {printable(line)}")
    return 0


def _about_the_body(case: Case) -> str:
    if case.state != "pending":
        return "erased, with the query, when it was answered"
    if case.body_is_whole:
        return counted(len(case.body), "byte") if case.body else "none"
    if case.body:
        return f"only its first {counted(len(case.body), 'byte')}; MORE WILL BE SENT than is shown"
    return "a stream that can't be shown; ALL OF IT WILL BE SENT"
