"""Whom a sidecar's records may name in `launched_by`: itself, or who had the agent bound to it.

Everything here blocks.
"""

from collections.abc import Iterator
from contextlib import suppress

import orjson

from broker.chains import MAX_DEPTH, Chain
from broker.leases import paths_to
from broker.proof.archive import Archive
from broker.proof.shipment import Rejected
from broker.proof.vetting import NOBODY
from exeat.service.principal import Principal

ANYONE = ""  # for a gateway, which knows who made each credential
_NAME_NOBODY = ('{"type":"decision"', '{"type":"outcome"')
_MEMBERS = ("launched_by", "issuer", "project", "agent")


def entitle(archive: Archive, who: Principal, chain: Chain, launched_by: str) -> None:
    """For good, since a record may be shipped long after its binding has ended."""
    archive.entitle(who.id, chain.issuer, chain.project, chain.path)
    if launched_by != who.name:
        archive.entitle(_acting(who, launched_by), chain.issuer, chain.project, chain.path)


def check_launchers(archive: Archive, who: Principal, lines: str) -> None:
    """Raises `Rejected`. What is malformed is left to the archive, which refuses it."""
    for by, issuer, project, agent in set(_launches(lines)):
        if by == who.name or (issuer, agent) == NOBODY:
            continue
        storable = "\0" not in issuer + project + agent
        if not storable or not any(
            archive.shelf.is_entitled(_acting(who, launcher), (issuer, project, path))
            for launcher in (ANYONE, by)
            for path in paths_to("/".join(agent.split("/", MAX_DEPTH)[:MAX_DEPTH]))
        ):
            raise Rejected(f"{by!r:.200} never had {agent!r:.200} bound to this sidecar")


def _launches(lines: str) -> Iterator[tuple[str, ...]]:
    for line in lines.split("\n"):
        if not line.startswith(_NAME_NOBODY):
            with suppress(orjson.JSONDecodeError, KeyError, TypeError):
                record = orjson.loads(line)
                yield tuple(str(record[name]) for name in _MEMBERS)


def _acting(who: Principal, launched_by: str) -> str:
    return orjson.dumps([who.id, launched_by]).decode()
