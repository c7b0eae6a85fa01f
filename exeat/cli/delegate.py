"""Sign a narrower chain for another holder's public key. No server is involved.

The grant has an agent's keys, from --grant, from flags or from both. Asking for more than any
ancestor has is an error. The chain is no secret: it is of no use without the holder's private key.
"""

import argparse
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keyfiles
from broker.acts import record_act
from broker.chains import Chain
from broker.database import explained
from broker.minting import check_delegation, extend
from exeat.cli.options import add_identity, identity_from
from exeat.config import Config, document, load
from exeat.config.problems import failure
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.revoked import Revocations
from exeat.spelling import suggest
from exeat.terminal import note
from exeat.trust import require_trusted
from policies.errors import ExeatError
from policies.grants import Grant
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


def run(args: argparse.Namespace) -> int:
    config, home = load(args.config), state_home()
    require_trusted(config, home, named=args.config)
    holder, asked, identity = _holder(args.holder), _asked(args), identity_from(args, config)
    _check_replaceable(args.out)
    now = time.time()
    held = identity.hold(config, home, now)
    parent = held.chain.links[-1].grant
    ttl = _ttl(asked.pop("ttl", None))
    grant = _grant(config, asked, parent)

    claimed = grant
    if grant.allow[: len(parent.allow)] == parent.allow:  # inherited, so bounded as they were
        claimed = grant.model_copy(update={"allow": grant.allow[len(parent.allow) :]})
    check_delegation(held.chain, config.agents, args.name, claimed, ttl, now)
    chain = extend(held, args.name, grant, ttl, now, holder, unverified=args.unverified)
    if refusal := Revocations(home).refusal(chain, list(map(config.agent_path, config.agents))):
        raise refusal

    _record(home, chain)
    if args.out:
        args.out.write_text(keyfiles.chain_text(chain))
    else:
        sys.stdout.write(keyfiles.chain_text(chain))
    until = datetime.fromtimestamp(chain.expires_at, UTC)
    note(f"delegated {chain.path} until {until:%Y-%m-%d %H:%M} UTC, as the link {chain.id[:12]}")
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


def _grant(config: Config, asked: dict[str, Any], parent: Grant) -> Grant:
    grant = config.grant_from(asked, parent)
    if not (asked.get("allow") or asked.get("capabilities")):
        raise ExeatError("this grant allows nothing", "add --allow, --capability or --grant")
    for name in grant.secrets:
        if name not in config.secrets:  # not repeated, since it may be a secret's value
            hint = suggest(name, config.secrets, "secrets defined")
            raise ExeatError("that is not the name of a secret in the configuration", hint)
    return grant


def _check_replaceable(out: Path | None) -> None:
    """A slip of the finger must not cost the key that lies beside the chain."""
    if out and out.is_file() and out.stat().st_size:
        try:
            keyfiles.read_unverified_links(out)
        except ExeatError:
            raise ExeatError(f"{out} exists and is not a chain", "choose another --out") from None


def _record(home: Path, chain: Chain) -> None:
    record = {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
    signed = {"task": chain.task, "chain": chain.id, "links": chain.tokens, "by": launched_by()}
    with explained(f"record the delegation in {home}"):
        record_act(home, "delegate", record | signed)
