"""End a credential for good. Every gateway cuts its open streams within a second.

The agent's other sandboxes go on. `exeat revoke --agent` stops them all.
"""

import argparse
import re

from exeat.cli.options import add_broker, broker_from
from exeat.gateway.terms import Credential
from exeat.launcher import launched_by
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat credential revoke 3f9c2a7be01d4c55
"""
_LISTED = "`exeat credential list` shows them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="from `exeat credential new` or `list`")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    # A password that has leaked, or the URL around it, names its credential too.
    found = re.fullmatch(r"(?:.*exg1-)?([0-9a-f]{16})(?:-.*)?", args.id.strip())
    if not found:
        raise ExeatError("a credential's id is 16 hexadecimal digits", _LISTED)
    revoked: Credential | None
    if client := broker_from(args):
        revoked = client.call("DELETE", f"/v1/credentials/{found[1]}", Credential)
    else:
        from exeat.gateway.local import local_registry

        with local_registry() as registry:
            revoked = registry.revoke(found[1], by=launched_by())
    if revoked is None:
        raise ExeatError(f"there is no credential {found[1]!r}", _LISTED)
    note(f"revoked {revoked.id}, of {revoked.path} in the sandbox {revoked.sandbox}")
    return 0
