"""A sandbox's CPU time and memory. They can't be reserved ahead, so they are charged once used."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Mapping

from broker.allowance import spent
from broker.interface import Context
from broker.leases import Claim, Granted, Payer, Renewal, Shortfall, hour_of
from broker.records import encode
from policies.budgets import in_units
from policies.errors import Refusal

log = logging.getLogger(__name__)


class LeaseTab:
    """A lease that never holds a block, so a crash forfeits nothing and keeps what was reported."""

    def __init__(
        self,
        payer: Payer,
        renew: Callable[[Renewal], Awaitable[Mapping[str, Granted]]],
        journal: Callable[[bytes], object],
        clock: Callable[[], float],
    ) -> None:
        self._payer = payer
        self._renew = renew
        self._journal = journal
        self._clock = clock
        self._lease = secrets.token_hex(12)
        self._reported: dict[str, int] = {}  # a lease that starts anew is charged only the rest

    async def charge(self, totals: Mapping[str, int]) -> None:
        for granted in (await self._report(totals, last=False)).values():
            if isinstance(granted.obstacle, Shortfall):
                raise spent(granted.obstacle, self._clock())

    async def close(
        self, totals: Mapping[str, int], context: Context, ending: Mapping[str, object]
    ) -> None:
        chain = context.chain
        record = {"type": "usage", "time": self._clock(), "lease": self._lease}
        record |= {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
        record |= {"task": chain.task, "chain": chain.id, "trust": chain.trust}
        for name in ("sandbox", "launched_by", "runtime", "isolation", "profile"):
            record[name] = getattr(context, name)
        record |= {meter: in_units(meter, total) for meter, total in totals.items()}
        self._journal(encode({**record, **ending}))
        try:
            await self._report(totals, last=True)
        except Refusal as refusal:
            log.error("the sandbox's last use was not charged, because %s", refusal.reason)

    async def _report(self, totals: Mapping[str, int], *, last: bool) -> Mapping[str, Granted]:
        claims = {
            meter: Claim(total, total, min(total, self._reported.get(meter, 0)), need=1)
            for meter, total in totals.items()
        }
        hour = hour_of(self._clock())
        granted = await self._renew(Renewal(self._lease, self._payer, hour, claims, last))
        self._reported |= {meter: claim.spent for meter, claim in claims.items()}
        return granted
