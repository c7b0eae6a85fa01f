"""Sign a narrower chain for another holder's public key, here or at a broker.

The grant has an agent's keys, from --grant, from flags or from both. Asking for more than any
ancestor has is an error. The chain is no secret: it is of no use without the holder's private key.
"""

import argparse
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keyfiles
from broker.chains import link_id
from exeat.cli.options import add_broker, add_identity, office_from
from exeat.config import document
from exeat.config.problems import failure
from exeat.office.terms import Delegation
from exeat.terminal import note
from policies.errors import ExeatError
from policies.units import parse_duration

EXAMPLES = """\
  exeat delegate --agent lead --name ci --holder ci.key.pub --allow api.github.com --out ci.chain
  exeat delegate --agent lead --name ci --holder ci.key.pub --grant ci.yaml --ttl 1h --out ci.chain
  exeat delegate --chain ci.chain --key ci.key --name lint --holder lint.key.pub --allow inherit
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_identity(parser)
    option = parser.add_argument
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    option("--name", required=True, help="the new agent's")
    option("--holder", required=True, metavar="KEY", help="a public key's file, or ed25519:...")
    option("--grant", type=Path, metavar="FILE", help="YAML, with an agent's keys")
    option("--allow", metavar="RULE", help="a host, a rule in { }, or inherit", **repeatable)
    option("--deny", metavar="RULE", help="a host, or a rule in { }", **repeatable)
    option("--capability", metavar="NAME", help="such as github-read", **repeatable)
    option("--secret", metavar="NAME", help="none unless named", **repeatable)
    option("--budget", metavar="SIZE", help="bytes for each day, or a whole budget in { }")
    option("--ttl", metavar="DURATION", help="default: as long as the parent has left")
    option("--unverified", action="store_true", help="don't vouch for the holder's key")
    option("--out", type=Path, metavar="FILE", help="default: standard output")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    with office_from(args, trusted=True) as office:
        holder, asked = _holder(args.holder), _asked(args)
        _check_replaceable(args.out)
        acting, key = office.acting(args.agent, args.task, args.chain, args.key)
        order = Delegation(
            acting=acting,
            name=args.name,
            holder=keyfiles.public_text(holder),
            ttl=_ttl(asked.pop("ttl", None)),
            grant=asked,
            unverified=args.unverified,
        )
        if key is None:
            made = office.delegate(order)
        else:
            links = (*acting.links, *filter(None, [acting.task_link]))
            made = office.register((*links, office.draft(order).signed(key, links[-1], holder)))

    if args.out:
        args.out.write_text(keyfiles.chain_text(made.links))
    else:
        sys.stdout.write(keyfiles.chain_text(made.links))
    until, link = datetime.fromtimestamp(made.expires_at, UTC), link_id(made.links[-1])
    note(f"delegated {made.path} until {until:%Y-%m-%d %H:%M} UTC, as the link {link[:12]}")
    return 0


def _holder(text: str) -> Ed25519PublicKey:
    if text.strip().startswith((keyfiles.PREFIX, "ssh-ed25519 ", "{", "-----")):
        found = keyfiles.parse_public_keys(os.fsencode(text), "--holder")
    else:
        found = keyfiles.read_public_keys(Path(text))
    if len(found) != 1:
        raise ExeatError(f"--holder has {len(found)} Ed25519 keys", "give exactly one")
    return found[0]


def _asked(args: argparse.Namespace) -> dict[str, Any]:
    """The file's keys. Flags add to its lists, and replace its budget and ttl."""
    asked: dict[str, Any] = {}
    if args.grant:
        asked = _mapping(keyfiles.read_file(args.grant, "grant", document.MAX_BYTES), args.grant)
    for key, values in (
        ("allow", [_flow(text, "--allow") for text in args.allow]),
        ("deny", [_flow(text, "--deny") for text in args.deny]),
        ("capabilities", args.capability),
        ("secrets", args.secret),
    ):
        if values:
            written = asked.get(key) or []
            asked[key] = [*(written if isinstance(written, list) else [written]), *values]
    if args.budget is not None:
        budget = _flow(args.budget, "--budget")
        asked["budget"] = budget if isinstance(budget, dict) else {"bytes": budget}
    if args.ttl is not None:
        asked["ttl"] = args.ttl
    for key in ("budget", "ttl"):  # a template that left one blank would otherwise lift a limit
        if key in asked and asked[key] is None:
            raise ExeatError(f"{args.grant}: {key} is empty", "fill it in or remove it")
    rules = asked.get("allow")
    if isinstance(rules, list) and "inherit" in rules and len(rules) > 1:
        raise ExeatError("inherit takes all the parent's rules", "give it alone, or list the rules")
    return asked


def _flow(text: str, flag: str) -> str | dict[str, Any]:
    return _mapping(os.fsencode(text), Path(flag)) if text.lstrip().startswith("{") else text


def _mapping(data: bytes, source: Path) -> dict[str, Any]:
    try:
        root, problems = document.read(data)
    except document.Unreadable as error:
        raise failure(source, [error.problem]) from None
    if problems:
        raise failure(source, problems)
    if not isinstance(root.value, dict):
        raise ExeatError(f"{source} is not keys and values", "write it as an agent in exeat.yaml")
    return root.value


def _ttl(value: object) -> int | None:
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise ExeatError(f"ttl: {error}") from None


def _check_replaceable(out: Path | None) -> None:
    """A slip of the finger must not cost the key that lies beside the chain."""
    if out and out.is_file() and out.stat().st_size:
        try:
            keyfiles.read_unverified_links(out)
        except ExeatError:
            raise ExeatError(f"{out} exists and is not a chain", "choose another --out") from None
