"""Read each secret as a sidecar would, and say whether that worked. No value is printed.

Tokens are really minted, and leases really taken and then revoked. Exits 1 if any secret fails.
"""

import argparse
import asyncio
import os
from contextlib import closing
from functools import partial
from pathlib import Path

from broker.chains import Chain
from broker.minting import mint
from exeat.cli import listing
from exeat.cli.listing import Column, Row
from exeat.config import Config, load
from exeat.home import state_home
from exeat.spelling import suggest
from exeat.terminal import note
from exeat.trust import require_trusted
from policies.errors import ExeatError, Refusal
from sidecar import errands
from sidecar.caller import holder_of
from sidecar.dialler import Dialler
from tokenizer.shapes import looks_like_a_token
from tokenizer.store import SecretStore
from tokenizer.vault.records import sweep

EXAMPLES = """\
  exeat secrets check
  exeat secrets check github --agent reviewer --format jsonl
"""
AT_ONCE = 8
FIELDS = ("secret", "agent", "kind", "source", "status", "version", "code", "reason", "hint")
TABLE = (
    Column("SECRET", lambda row: row["secret"]),
    Column("AGENT", lambda row: row["agent"] or ""),
    Column("KIND", lambda row: row["kind"]),
    Column("SOURCE", lambda row: row["source"]),
    Column("STATUS", lambda row: row["status"], alarming=lambda row: row["status"] == "failed"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="SECRET", help="default: all")
    parser.add_argument("--agent", metavar="NAME", help="only the secrets that this agent holds")
    listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    config, home = load(args.config), state_home()
    require_trusted(config, home, config.named)  # it says where secrets are sent
    for name in set(args.names) - config.secrets.keys():
        raise ExeatError("there is no such secret", suggest(name, config.secrets, "secrets"))
    agents = [config.choose_agent(args.agent)] if args.agent else config.agents
    chains = [mint(home, config.project, config.agents, agent) for agent in agents]
    names = list(dict.fromkeys(args.names or config.secrets))
    if args.agent and not args.names:
        names = [name for name in names if name in chains[0].secrets]

    rows = asyncio.run(_check(config, home, names, chains))
    left_behind = sweep(home, os.environ)
    if not listing.write(rows, args.format, FIELDS, TABLE) and args.format == "table":
        note("there is no secret to check")
    for row in rows if args.format == "table" else ():
        if row["reason"]:
            why = ExeatError(row["reason"], row["hint"] or "")
            note(f"{row['agent']}: {why}" if row["agent"] else str(why))
    for warning in left_behind:
        note(f"warning: {warning}")
    return int(bool(left_behind) or any(row["status"] == "failed" for row in rows))


def lone_store(config: Config, home: Path) -> SecretStore:
    """One that reaches token endpoints with no sidecar running."""
    store = SecretStore(config.secrets, os.environ, home=home, sections=config.sections)
    # Made late, so that a bad CA file fails only the secrets that need it.
    dialler = partial(Dialler, config.upstream, config.limits, store, set())
    store.post = lambda *request: errands.post(dialler(), *request)
    return store


async def _check(config: Config, home: Path, names: list[str], chains: list[Chain]) -> list[Row]:
    store = lone_store(config, home)
    holders = {chain: holder_of(chain, "check") for chain in chains}
    room = asyncio.Semaphore(AT_ONCE)

    async def check(name: str, chain: Chain | None) -> Row:
        secret = config.secrets[name]
        row = dict.fromkeys(FIELDS) | {"secret": name, "agent": chain and chain.path}
        row |= {"kind": secret.kind, "source": _shown(secret.shown_source)}
        if secret.is_scoped and chain is None:
            reason = f"secret {name} differs for each agent, and none here holds it"
            return row | {"status": "skipped", "reason": reason}
        try:
            async with room:
                version = (await store.get(name, holders[chain] if chain else None)).version
        except Refusal as fault:
            why = {"code": fault.code.value, "reason": fault.reason, "hint": fault.hint}
            return row | {"status": "failed", **why}
        return row | {"status": "ok", "version": version}

    def users(name: str) -> list[Chain | None]:
        scoped = config.secrets[name].is_scoped
        return [chain for chain in chains if scoped and name in chain.secrets] or [None]

    with closing(store):
        return await asyncio.gather(*(check(name, its) for name in names for its in users(name)))


def _shown(source: str) -> str:
    """`env:$TOKEN`, expanded by a shell or a template, is the secret itself."""
    scheme, _, locator = source.partition(":")
    return f"{scheme}:<hidden>" if looks_like_a_token(locator.split("/")[-1].encode()) else source
