"""Sidecars are handed the secrets that their bound chains grant, and no others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from broker.remote.wire import ROOT, Given, Wants
from exeat.fleet.bindings import Bindings, Claimed
from exeat.fleet.custody import Custody
from exeat.service.principal import Principal
from exeat.service.routing import SIDECARS, chore, lifespan, route
from exeat.service.service import Service
from policies.errors import Refusal


@route("POST", f"{ROOT}/secrets", to=SIDECARS, max_body=16 * 2**20)
async def hand(service: Service, who: Principal, body: Wants) -> list[dict[str, Given]]:
    """The present value of secrets, for each of the sidecar's agents that asks."""

    def check() -> list[Claimed | Refusal]:
        claim, checked = service.part(Bindings).claims_of(who), list[Claimed | Refusal]()
        for want in body.wants:
            try:
                checked.append(claim(want.chain))
            except Refusal as refusal:
                if refusal.code.status == 503:  # the stores have failed, which says nothing of it
                    raise
                checked.append(refusal)
        return checked

    custody, claims = service.part(Custody), await asyncio.to_thread(check)
    return await asyncio.gather(*map(custody.hand, [who] * len(claims), body.wants, claims))


@chore(every=1, only="broker")
async def end_tenancies(service: Service) -> None:
    if (custody := service.part(Custody)).has_tenants:
        revoked = None
        with suppress(Refusal):
            revoked = (await asyncio.to_thread(service.part(Bindings).revocations))[2]
        custody.tidy(revoked)


@lifespan(only="broker")
async def keeping(service: Service) -> AsyncIterator[None]:
    custody = service.part(Custody)
    yield
    await custody.close()
