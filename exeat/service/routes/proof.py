"""Proof that the log is whole, and its retention."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from broker.keyfiles import to_jwks
from broker.proof.bundles import write_bundle
from broker.proof.checkpoints import write_checkpoint
from broker.proof.report import Progress
from broker.proof.retention import Tidied
from broker.proof.shelf import BROKER
from broker.proof.work import PruneOrder, Step
from broker.search.comparison import compare
from broker.verify import verify_archive
from exeat.config.access import EVERY, Role
from exeat.outlets.holds import collectors_hold
from exeat.service.errors import Forbidden, TooMany, Unavailable
from exeat.service.principal import Principal
from exeat.service.routes.audit import log_of
from exeat.service.routing import chore, route
from exeat.service.service import Service
from policies.model import Model
from policies.units import format_duration

AT_ONCE = 3  # readers of the whole log, on one replica
TIDY_SECONDS = 600
_LINES = "application/x-ndjson"

log = logging.getLogger(__name__)


class Check(Model):
    index: bool = False
    """Also hold the index against the log. It needs an auditor of every team."""


@dataclass
class _Busy:
    service: Service
    readers: int = 0


@route("GET", "/v1/proof/keys", to=Role.AUDITOR)
def keys(service: Service) -> dict[str, Any]:
    """The public keys that sign the log, as a JWKS. The present one is first."""
    return to_jwks(service.archive.keys.public())


@route("GET", "/v1/proof/verify", to=Role.AUDITOR, produces=_LINES)
async def verify(
    service: Service, who: Principal, request: web.Request, query: Check
) -> web.StreamResponse:
    """Check the whole log. Lines tell the progress, and the last has the report but no record."""
    if query.index:
        who.require(Role.AUDITOR)

    def work(progress: Progress) -> Step:
        report = verify_archive(service.archive, progress=progress)
        if query.index and report.ok:
            compare(log_of(service), report, progress)
        return Step(report=report)

    return await _in_steps(service, request, work)


@route("GET", "/v1/proof/checkpoint", to=Role.AUDITOR, produces=_LINES)
async def checkpoint(service: Service, request: web.Request) -> web.StreamResponse:
    """Where each segment ends now, signed. It holds no record."""
    return await _streamed(service, request, _LINES, write_checkpoint(service.archive))


@route("GET", "/v1/proof/bundle", to=Role.AUDITOR, produces="application/gzip")
async def bundle(service: Service, who: Principal, request: web.Request) -> web.StreamResponse:
    """The log, to verify offline. An auditor of some teams gets an extract of their records."""
    scope = None if who.has(Role.AUDITOR, team=EVERY) else who.scope(Role.AUDITOR)

    def pieces() -> Iterator[bytes]:
        service.record(who, "audit_export", {"teams": sorted(who.teams(Role.AUDITOR))})
        yield from write_bundle(service.archive, scope, _until_draining(service))

    return await _streamed(service, request, "application/gzip", pieces())


@route("POST", "/v1/proof/prune", to=Role.ADMIN, produces=_LINES)
async def prune(
    service: Service, who: Principal, request: web.Request, body: PruneOrder
) -> web.StreamResponse:
    """Compress and remove old segments. Lines tell the progress, and the last what was done."""
    who.require(Role.ADMIN)
    rules = service.config.retention
    if rules.keep and body.older_than is not None and body.older_than < rules.keep:
        reason = f"this broker keeps its log for {format_duration(rules.keep)}"
        raise Forbidden(reason, "change retention.keep in its configuration")

    def work(progress: Progress) -> Step:
        return Step(tidied=_tidied(service, body, who.name, progress))

    return await _in_steps(service, request, work)


@chore(every=TIDY_SECONDS, only="broker")
def retain(service: Service) -> None:
    for problem in _tidied(service, PruneOrder(), BROKER, _until_draining(service)).problems:
        log.error("not pruned, because it fails its check: %s", problem)


def _tidied(service: Service, order: PruneOrder, by: str, progress: Progress) -> Tidied:
    config, archive = service.config, service.archive
    with collectors_hold(config, service.home, archive, service.stores.postgres) as awaited:
        return order.carry_out(archive, config.retention, by, progress, awaited)


def _until_draining(service: Service) -> Progress:
    def progress(done: int, total: int) -> None:
        if service.draining.is_set():
            raise Unavailable("the broker is stopping", "try again")

    return progress


@contextmanager
def _a_turn(service: Service) -> Iterator[None]:
    busy = service.part(_Busy)
    if busy.readers >= AT_ONCE:
        raise TooMany(f"{AT_ONCE} others are reading the whole log", "try again when one is done")
    busy.readers += 1
    try:
        yield
    finally:
        busy.readers -= 1


async def _streamed(
    service: Service, request: web.Request, kind: str, pieces: Iterator[bytes]
) -> web.StreamResponse:
    reply = web.StreamResponse(headers={"Content-Type": kind})
    with _a_turn(service):
        while piece := await asyncio.to_thread(_some, pieces):
            await reply.prepare(request)  # not before, so that an early failure has its status
            await reply.write(piece)
    return reply


def _some(pieces: Iterator[bytes]) -> bytes:
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= 2**16:
            break
    return bytes(gathered)


async def _in_steps(
    service: Service, request: web.Request, work: Callable[[Progress], Step]
) -> web.StreamResponse:
    """The work ends at its next step once the caller has gone."""
    reply = web.StreamResponse(headers={"Content-Type": _LINES})
    reached, wanted, check = (0, 0), True, _until_draining(service)

    def progress(done: int, total: int) -> None:
        nonlocal reached
        reached = done, total
        check(done, total)
        if not wanted:
            raise CancelledError

    async def say(step: Step) -> None:
        await reply.prepare(request)
        await reply.write(step.model_dump_json(exclude_unset=True).encode() + b"\n")

    with _a_turn(service):
        working = asyncio.ensure_future(asyncio.to_thread(work, progress))
        try:
            while not (await asyncio.wait([working], timeout=0.5))[0]:
                await say(Step(done=reached[0], total=reached[1]))
            await say(working.result())
        finally:
            wanted = False
            working.cancel()
    return reply
