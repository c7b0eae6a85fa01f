"""Make an API token for a person or a program, or an enrolment token for sidecars.

It is printed once, and the broker keeps only its hash. On the broker's own machine this needs no
token, which is how the first admin gets one. Elsewhere it is for admins, within their own teams.
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from pydantic import ValidationError

from exeat.cli.options import add_broker, duration
from exeat.cli.token_list import row_of, tokens_from
from exeat.config.access import EVERY, Role
from exeat.office.tokens import DEFAULT_TTL, MAX_TTL, OVERLAP, TokenOrder
from exeat.terminal import note
from policies.errors import ExeatError
from policies.units import format_duration

EXAMPLES = """\
  exeat token new ops --role admin
  exeat token new web-ci --role launcher --role auditor --team web --ttl 30d
  exeat token new web-hosts --enrolment --team web --out web-hosts.token
  exeat token new web-hosts --rotate
"""
_FIXES = {
    "name": "a name has up to 64 letters, digits, dots, hyphens and underscores",
    "teams": "give --team a team's name, or '*'",
    "ttl": f"--ttl is from 1s to {format_duration(MAX_TTL)}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, kind = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    option("name", metavar="NAME", help="the log calls its holder token:NAME")
    kind.add_argument("--role", action="append", choices=[role.value for role in Role])
    kind.add_argument("--enrolment", action="store_true", help="for sidecars; see `identities:`")
    overlap = f"a new secret for it; the old one works for {format_duration(OVERLAP)} more"
    kind.add_argument("--rotate", action="store_true", help=overlap)
    option("--team", action="append", metavar="NAME", help="default: all that you are admin of")
    option("--ttl", type=duration, metavar="TIME", help=f"default: {format_duration(DEFAULT_TTL)}")
    option("--out", type=Path, metavar="FILE", help="a new file, for you alone to read")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    asked = {key: getattr(args, key) for key in ("name", "enrolment", "rotate", "ttl")}
    try:
        order = TokenOrder.model_validate(
            asked | {"roles": args.role or (), "teams": args.team or ()}
        )
    except ValidationError as error:
        where = "".join(map(str, error.errors()[0]["loc"][:1]))
        hint = _FIXES.get(where, "--rotate keeps a token's teams; leave out --team")
        raise ExeatError("no such token can be made", hint) from None
    with ExitStack() as stack:
        file = None
        if args.out:  # first, so that no token is made and then lost
            file = stack.enter_context(open(args.out, "x", opener=_private))
            stack.push(lambda failure, *_: args.out.unlink() if failure else None)
        made = stack.enter_context(tokens_from(args)).new(order)
        print(made.token, file=file)
    teams = "every team" if EVERY in made.teams else ", ".join(made.teams)
    what, until = ", ".join(made.roles) or "sidecars", row_of(made)["expires"][:16]
    note(f"{made.name} is for {what} in {teams}, until {until.replace('T', ' ')} UTC")
    return 0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
