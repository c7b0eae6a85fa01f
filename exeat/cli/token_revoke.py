"""End a token, on every replica. Its streams and console sign-ins end within five seconds.

The API tokens that it made end with it. Its enrolment tokens and the chains that it minted stay
good: see `exeat token list` and `exeat revoke`.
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
        before = {each.name for each in tokens.all() if not each.orphaned}
        ended = tokens.revoke(args.name)
        print(printable(f"Revoked the token {ended.name}."))
        with suppress(Unauthenticated):  # it was the caller's own
            left = [each for each in tokens.all() if each.name in before]
            if orphans := [each.name for each in left if each.orphaned]:
                note(f"these end with it: {', '.join(orphans)}")
            makers = {f"token:{name}" for name in (ended.name, *orphans)}
            if made := [each.name for each in left if each.by in makers and not each.orphaned]:
                note(f"it made {', '.join(made)}, which stay good until they are revoked too")
    return 0
