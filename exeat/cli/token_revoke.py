"""End a token, on every replica. Its streams and console sign-ins end within five seconds.

Chains that it minted and tokens that it made stay good: see `exeat revoke` and `exeat token list`.
"""

import argparse
from contextlib import suppress

from exeat.cli.options import add_broker
from exeat.cli.token_list import tokens_from
from exeat.office.tokens import TOKEN
from exeat.service.errors import Unauthenticated
from exeat.terminal import note, printable

EXAMPLES = """\
  exeat token revoke web-ci
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="or the token itself")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if whole := TOKEN.fullmatch(args.name):
        args.name = whole[1]  # so that a token that was found somewhere can be ended as it is
    with tokens_from(args) as tokens:
        ended = tokens.revoke(args.name)
        print(printable(f"Revoked the token {ended.name}."))
        with suppress(Unauthenticated):  # it was the caller's own
            if made := [each.name for each in tokens.all() if each.by == f"token:{ended.name}"]:
                note(f"it made {', '.join(made)}, which stay good until they are revoked too")
    return 0
