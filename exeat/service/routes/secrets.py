"""Sidecars are handed the secrets that their bound chains grant, and no others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from broker.remote.wire import ROOT, Given, Wants
from exeat.fleet.claims import Claimed, Claims
from exeat.fleet.custody import Custody
from exeat.service.errors import Unavailable
from exeat.service.principal import Principal
from exeat.service.routing import SIDECARS, chore, lifespan, route
from exeat.service.service import Service
from policies.errors import Refusal


@route("POST", f"{ROOT}/secrets", to=SIDECARS, max_body=16 * 2**20)
async def hand(service: Service, who: Principal, body: Wants) -> list[dict[str, Given]]:
    """The present value of secrets, for each of the sidecar's agents that asks."""

    def check() -> list[Claimed | Refusal]:
        claim, checked = service.part(Claims).of(who), list[Claimed | Refusal]()
        for want in body.wants:
            try:
                checked.append(claim(want.chain))
            except Refusal as refusal:
                if refusal.code.status == 503:  # the stores have failed, which says nothing of it
                    raise
                checked.append(refusal)
        return checked

    config = service.config
    custody, claims = service.part(Custody), await asyncio.to_thread(check)
    given = await asyncio.gather(*map(custody.hand, [who] * len(claims), body.wants, claims))
    if service.config is not config:  # a name may now stand for a secret that is not granted
        raise Unavailable("the configuration changed meanwhile")
    return given


@chore(every=1, only="broker")
async def end_tenancies(service: Service) -> None:
    if (custody := service.part(Custody)).has_tenants:
        revoked = None
        with suppress(Refusal):
            revoked = (await asyncio.to_thread(service.part(Claims).revocations))[2]
        custody.tidy(revoked)


@lifespan(only="broker")
async def keeping(service: Service) -> AsyncIterator[None]:
    custody = service.part(Custody)
    yield
    await custody.close()
