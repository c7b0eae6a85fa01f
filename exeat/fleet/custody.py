"""The broker's secrets: read and derived here, and handed to sidecars whose chains grant them."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from broker.chains import Chain
from broker.remote.secrets import IDLE_REFRESH
from broker.remote.wire import Fault, Given, Value, Want
from broker.revocations import Revoked
from broker.webhook import Notifier
from exeat.fleet.claims import Claimed
from exeat.fleet.shelf import PaperShelf
from exeat.service.principal import Principal
from exeat.service.service import Service
from policies.errors import Code, Refusal
from sidecar import errands
from sidecar.caller import holder_of
from sidecar.dialler import Dialler
from tokenizer.config import SecretConfig
from tokenizer.context import Holder
from tokenizer.descriptions import is_plain
from tokenizer.secret import Secret, unavailable
from tokenizer.store import SecretStore

MAX_HOLDERS = 100_000  # of secrets that each agent has to itself, on one replica
MAX_EACH = 25_000  # of them for one identity, so that it can't leave others none


@dataclass(slots=True)
class _Tenant:
    holder: Holder
    chain: Chain
    asked: float


class Custody:
    """Belongs to the event loop."""

    def __init__(self, service: Service) -> None:
        config = service.config
        shelf = PaperShelf(service.stores.papers) if service.stores.postgres else None
        self.store = SecretStore(
            config.secrets, os.environ, home=service.home, sections=config.sections, shelf=shelf
        )
        self.store.post = self._post
        self.notifier = Notifier(self.store, time.time)
        self._service = service
        self._tenants: dict[tuple[str, str], _Tenant] = {}
        self._counts = Counter[str]()  # of tenants, by identity
        self._dialler: Dialler | None = None
        service.on_reload.append(self._reconfigure)

    async def hand(
        self, who: Principal, want: Want, claimed: Claimed | Refusal
    ) -> dict[str, Given]:
        if not want.names:
            self._evict((who.id, want.holder))
        answers = await asyncio.gather(*(self._give(who, want, claimed, n) for n in want.names))
        return dict(zip(want.names, answers, strict=True))

    def tidy(self, revoked: Revoked | None) -> None:
        """What was leased for an agent goes back, even if its sidecar never says so."""
        now = time.time()
        silent = now - 2 * IDLE_REFRESH - self._service.config.service.offline
        for key, tenant in list(self._tenants.items()):
            ended = now >= tenant.chain.expires_at or (revoked and revoked.covers(tenant.chain))
            if ended or tenant.asked < silent:
                self._evict(key)

    @property
    def has_tenants(self) -> bool:
        return bool(self._tenants)

    async def close(self) -> None:
        self.notifier.close()
        await self.store.settle()
        self.store.close()

    async def _give(
        self, who: Principal, want: Want, claimed: Claimed | Refusal, name: str
    ) -> Given:
        try:
            if isinstance(claimed, Refusal):
                return Given(fault=Fault.of(claimed))
            proxy = self._service.config.upstream.proxy
            # Whoever dials for an agent needs the corporate proxy's login, though no chain has it.
            login = proxy and name == proxy.credentials and who.runs.roots != frozenset()
            if not login and name not in claimed.good().secrets:
                reason = f"{claimed.chain.path} is not granted the secret {name}"
                raise Refusal(Code.PLACEHOLDER_MISUSE, reason)
            config = self.store.configs.get(name)
            scoped = config and config.is_scoped and not login
            holder = self._holder((who.id, want.holder), claimed) if scoped else None
            secret = await self.store.get(name, holder)
            lifetime = self.store.lifetime(name, holder)
            value = _value(secret, self.store.configs[name])
            return Given(value=value, lifetime=lifetime if lifetime < math.inf else None)
        except Refusal as refusal:
            return Given(fault=Fault.of(refusal))

    def _holder(self, key: tuple[str, str], claimed: Claimed) -> Holder:
        tenant, chain = self._tenants.get(key), claimed.chain
        if tenant and _agent(tenant.chain) != _agent(chain):
            self._evict(key)
            tenant = None
        if tenant is None:
            if len(self._tenants) >= MAX_HOLDERS or self._counts[key[0]] >= MAX_EACH:
                raise unavailable("this replica holds secrets for as many agents as it may")
            self._counts[key[0]] += 1
            # Named after its sidecar, so that no other can share its leases by choosing a name.
            tenant = self._tenants[key] = _Tenant(holder_of(chain, " ".join(key)), chain, 0)
        if (holder := tenant.holder).grants != claimed.grants:
            # Its sidecar has the value, so a lease that is no longer granted must end.
            self.store.withdraw(holder, holder.secrets - claimed.secrets)
            holder.grants, holder.secrets = claimed.grants, claimed.secrets
        tenant.chain, tenant.asked = chain, time.time()
        return holder

    def _evict(self, key: tuple[str, str]) -> None:
        if tenant := self._tenants.pop(key, None):
            self.store.release(tenant.holder)
            self._counts[key[0]] -= 1
            if not self._counts[key[0]]:
                del self._counts[key[0]]

    def _reconfigure(self) -> None:
        self.store.reconfigure(self._service.config.secrets, self._service.config.sections)
        self._dialler = None

    async def _post(self, url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, bytes]:
        config = self._service.config
        self._dialler = self._dialler or Dialler(config.upstream, config.limits, self.store, set())
        return await errands.post(self._dialler, url, headers, body)


def _agent(chain: Chain) -> tuple[str, str, str]:
    return chain.issuer, chain.path, chain.assigned


def _value(secret: Secret, config: SecretConfig) -> Value:
    fields = {} if is_plain(config) else secret.reveal_fields()
    return Value(
        value=secret.reveal(),
        fields=tuple((name, *field) for name, field in fields.items()),
        source=secret.source,
        version=secret.version,
        # A sidecar that has yet to hear of a change must not send a new value to the old hosts.
        hosts=config.hosts if secret.hosts is None else secret.hosts,
    )
