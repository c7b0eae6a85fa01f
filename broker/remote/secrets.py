"""Secrets as a joined sidecar holds them: asked for in each agent's name, and kept fresh."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from broker.remote.batches import Batches
from broker.remote.contact import Contact, uptime
from broker.remote.line import Denied, Unreachable
from broker.remote.seats import Seats
from broker.remote.wire import ROOT, Given, Ref, Value, Want, Wants
from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig
from tokenizer.context import Holder
from tokenizer.entry import SOONEST
from tokenizer.secret import Secret, unavailable
from tokenizer.store import CLOSE_SECONDS, SecretStore

IDLE_REFRESH = 30  # seconds, once unused for as long; asking is also what keeps a Vault lease
SLACK = 2  # seconds by which a refresh may be late, and for which a request waits for one
TIMEOUT = 45  # the broker may have to wait for Vault, and then for a token endpoint


@dataclass(slots=True)
class _Kept:
    secret: Secret
    value: Value
    links: tuple[str, ...]  # the chain that it was given for
    fresh_until: float
    ends: float  # until when it serves, while the broker can't be reached


@dataclass(eq=False, slots=True)
class _Purse:
    """One holder's secrets. They are asked for together, as two may come from one Vault lease."""

    holder: Holder | None
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    names: set[str] = field(default_factory=set)
    kept: dict[str, _Kept] = field(default_factory=dict)
    ref: Ref | None = None
    links: tuple[str, ...] = ()  # the chain that last asked
    asked: float = 0.0
    used: float = 0.0
    flight: asyncio.Task[dict[str, Refusal]] | None = None


class RemoteSecrets(SecretStore):
    def __init__(self, configs: Mapping[str, SecretConfig], contact: Contact, seats: Seats) -> None:
        super().__init__(configs, {}, uptime)
        self._contact = contact
        self._seats = seats
        self._purses: dict[Holder | None, _Purse] = {}
        self._secrets: dict[tuple[str, Value], Secret] = {}  # so that holders share one object
        self._users = Counter[tuple[str, Value]]()
        self._batches = Batches(self._send, lambda want: want.chain.size)
        self._parting: set[asyncio.Task[None]] = set()

    def cached(self, name: str, holder: Holder | None = None) -> Secret | None:
        purse = self._purses.get(holder)
        if purse is None or (kept := purse.kept.get(name)) is None:
            return None
        now = purse.used = uptime()
        current = holder is None or kept.links == holder.links
        return kept.secret if current and now < kept.fresh_until else None

    async def get(self, name: str, holder: Holder | None = None) -> Secret:
        while not (secret := self.cached(name, holder)):
            if name not in self.configs:
                raise unavailable(f"no secret named {name} is configured")
            if holder and holder.ended:
                raise Refusal(Code.CHAIN_EXPIRED, f"{holder.path} has been ended")
            purse = self._purses.get(holder) or self._purses.setdefault(holder, _Purse(holder))
            purse.names.add(name)
            kept, flight = purse.kept.get(name), self._refresh(purse)
            if kept and uptime() < kept.ends and (holder is None or kept.links == holder.links):
                await asyncio.wait([flight], timeout=SLACK if self._contact.connected else 0)
                if not flight.done():
                    _stretch(kept)
                    continue
            fault = (await asyncio.shield(flight)).get(name)
            if fault and not self.cached(name, holder):
                raise Refusal(fault.code, fault.reason, fault.hint)
        return secret

    def release(self, holder: Holder) -> None:
        holder.ended = True
        self._empty(holder)

    def reconfigure(
        self, configs: Mapping[str, SecretConfig], sections: Mapping[str, Any] | None = None
    ) -> None:
        changed = {name for name, old in self.configs.items() if configs.get(name) != old}
        self.configs = dict(configs)
        for purse in self._purses.values():
            purse.names -= changed
            for name in changed:
                self._forget(purse, name)

    async def settle(self) -> None:
        for holder in list(self._purses):
            self._empty(holder)
        if self._parting and self._contact.connected:
            await asyncio.wait(self._parting, timeout=CLOSE_SECONDS)

    async def refresh_due(self) -> None:
        """Those that are nearly due go too, so that they come to share a call."""
        now = uptime()
        ages = {
            purse: (now - purse.asked) / self._period(purse, now) for purse in self._purses.values()
        }
        if max(ages.values(), default=0) >= 1:
            for purse in (each for each, age in ages.items() if age >= 0.5 and each.names):
                self._refresh(purse)

    def _period(self, purse: _Purse, now: float) -> float:
        if purse.holder and purse.holder.links != purse.links:  # its chain has been renewed
            return SOONEST
        busy = now - purse.used < IDLE_REFRESH
        return min([IDLE_REFRESH, *(self.configs[name].refresh for name in purse.names if busy)])

    def _refresh(self, purse: _Purse) -> asyncio.Task[dict[str, Refusal]]:
        if purse.flight is None or purse.flight.done():
            purse.flight = asyncio.create_task(self._fetch(purse))
        return purse.flight

    async def _fetch(self, purse: _Purse) -> dict[str, Refusal]:
        holder, names, configs = purse.holder, tuple(purse.names), self.configs
        links = purse.links = holder.links if holder else ()
        asked = purse.asked = uptime()
        try:
            purse.ref = self._seats.ref(links) if holder else self._seats.any_ref()
            answers = await self._batches.ask(Want(chain=purse.ref, holder=purse.id, names=names))
        except Refusal as refusal:
            for name, kept in list(purse.kept.items()):
                if refusal.code.status == 503 and uptime() < kept.ends:
                    _stretch(kept)
                else:
                    self._forget(purse, name)
            return dict.fromkeys(names, refusal)
        faults = {}
        for name in names:
            given = answers.get(name, Given())
            if self._purses.get(holder) is not purse or configs[name] != self.configs.get(name):
                continue
            if given.value is None or asked + (given.lifetime or math.inf) <= uptime():
                self._forget(purse, name)
                expired = unavailable(f"secret {name} has expired")
                faults[name] = given.fault.refusal() if given.fault else expired
            else:
                self._keep(purse, name, given.value, links, asked + (given.lifetime or math.inf))
        return faults

    def _keep(
        self, purse: _Purse, name: str, value: Value, links: tuple[str, ...], dies: float
    ) -> None:
        key, config, now = (name, value), self.configs[name], uptime()
        if key not in self._secrets:
            self._secrets[key] = _secret(name, value, config)
            self.scrubber.learn(self._secrets[key])
        self._users[key] += 1
        self._forget(purse, name)
        ends = min(dies, now + IDLE_REFRESH + SLACK + self._contact.terms.offline)
        fresh_until = min(ends, now + config.refresh + SLACK)
        purse.kept[name] = _Kept(self._secrets[key], value, links, fresh_until, ends)

    def _forget(self, purse: _Purse, name: str) -> None:
        if kept := purse.kept.pop(name, None):
            key = name, kept.value
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._secrets[key]
                if kept.secret.slot != name:
                    self.scrubber.retire(kept.secret.slot)

    def _empty(self, holder: Holder | None) -> None:
        if (purse := self._purses.pop(holder, None)) is None:
            return
        for name in list(purse.kept):
            self._forget(purse, name)
        if purse.ref and any(self.configs[name].is_scoped for name in purse.names):
            want = Want(chain=purse.ref, holder=purse.id, names=())
            self._parting.add(task := asyncio.create_task(self._part(purse, want)))
            task.add_done_callback(self._parting.discard)

    async def _part(self, purse: _Purse, want: Want) -> None:
        if purse.flight:  # it may be taking a lease at this moment
            await purse.flight
        with suppress(Refusal):  # the broker gives a lease back by itself, if later
            await self._batches.ask(want)

    async def _send(self, wants: list[Want]) -> list[dict[str, Given]]:
        path, reply = f"{ROOT}/secrets", list[dict[str, Given]]
        try:
            body = Wants(wants=wants)
            return await self._contact.ask("POST", path, reply, body, timeout=TIMEOUT, lane=path)
        except Denied as denied:
            raise denied if denied.status in (401, 403) else Unreachable(denied.reason) from None


def _stretch(kept: _Kept) -> None:
    kept.fresh_until = min(kept.ends, max(kept.fresh_until, uptime() + SLACK))


def _secret(name: str, value: Value, config: SecretConfig) -> Secret:
    return Secret(
        name,
        value.value,
        value.source,
        value.version,
        fields={key: text for key, text, _ in value.fields},
        hidden=[text for _, text, hidden in value.fields if hidden],
        hosts=None if value.hosts == config.hosts else value.hosts,
        slot=object() if config.is_scoped else None,
    )
