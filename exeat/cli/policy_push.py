"""Publish Rego to the fleet, as a numbered revision in the audit log.

It replaces the last revision for that team, or with --team '*' the last for all teams. Either can
only narrow: the chains, the broker's own `policy:` and the other revision still apply.
"""

import argparse
from pathlib import Path

from exeat.cli.options import add_broker, required_broker
from exeat.cli.policy_revisions import announce
from exeat.home import state_home
from exeat.office.revisions import MAX_ARCHIVE, Revision
from exeat.trust import guarded_disk
from policies.compiler import compile_rego
from policies.errors import ExeatError

EXAMPLES = """\
  exeat policy push ./web-policy --team web --message "no pushes on Fridays"
  exeat policy push bundle.tar.gz --team '*'
  exeat policy push --withdraw --team web
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("rego", nargs="*", type=Path, metavar="PATH", help="Rego, or one built bundle")
    option("--team", metavar="NAME", help="or '*'; default: the one that you are author of")
    option("--message", default="", metavar="TEXT", help="for the audit log")
    option("--withdraw", action="store_true", help="leave the team with no pushed Rego")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if bool(args.rego) == args.withdraw:
        raise ExeatError("give either Rego or --withdraw", "as in: exeat policy push ./org-policy")
    client, query = required_broker(args), {"team": args.team, "message": args.message}
    if args.withdraw:
        announce(client.call("DELETE", "/v1/policy", Revision, query=query))
    else:
        archive, path = _built(args.rego), "/v1/policy/revisions"
        announce(client.call("POST", path, Revision, body=archive, query=query, timeout=120))
    return 0


def _built(paths: list[Path]) -> bytes:
    disk = guarded_disk(state_home())
    if not any(path.name.endswith((".tar.gz", ".tgz")) for path in paths):
        archive = compile_rego(paths, None, disk).pack()
    elif len(paths) == 1:
        archive = disk.read(paths[0])
    else:
        raise ExeatError("a bundle can't be mixed with other policy", "build them as one")
    if len(archive) > MAX_ARCHIVE:
        raise ExeatError(f"the bundle is over {MAX_ARCHIVE:,} bytes", "leave out some data")
    return archive
