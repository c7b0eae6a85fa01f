"""A launched agent and the sub-agents below it. Their keys never leave this process."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from broker.interface import Broker
from broker.leases import Payer
from broker.minting import Held, check_delegation, extend
from exeat.config import Config
from exeat.desk.orders import Order, check_cost, claimed
from exeat.placement import require_floor
from exeat.terminal import note
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Grant
from sidecar.caller import Caller
from sidecar.gate.phases import DESK_HOST
from sidecar.server import Sidecar
from tokenizer.placeholders import Placeholders

# Ending a sub-agent frees its place, but its record and its account stay.
BURST, A_SECOND = 1000, 5
MAX_ACCOUNTS = 10_000


@dataclass(eq=False, slots=True)
class Member:
    caller: Caller
    held: Held
    configured: str | None = None
    """Its name in `exeat.yaml`, if it has one."""
    parent: "Member | None" = None
    order: Order | None = None
    deadline: int | None = None
    confined: bool = True
    """Whether the sandbox is its own, and not its parent's."""
    password: str = ""
    """Names it on its parent's listener."""
    address: str = ""
    """Of the proxy, as its sandbox reaches it."""
    children: list["Member"] = field(default_factory=list)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    def descendants(self) -> Iterator["Member"]:
        """Parents before their children."""
        for child in self.children:
            yield child
            yield from child.descendants()


class Family:
    def __init__(
        self,
        root: Member,
        config: Config,
        sidecar: Sidecar,
        broker: Broker,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.root = root
        self.config = config
        self.sidecar = sidecar
        self.broker = broker
        self.offers_siblings = False
        self.at_gateway = False
        self._apart = False
        self._clock = clock
        self._members = {root.caller: root}
        self._accounts: set[Payer] = set()
        self._credit, self._credit_at = float(BURST), clock()

    def __contains__(self, caller: Caller) -> bool:
        return caller in self._members

    def keep_apart(self) -> None:
        """Among strangers, what is masked in a reply must not tell of their short secrets."""
        self._apart = True
        self.root.caller.placeholders.keep_apart()
        self._mask_proxy_login(self.root)

    def member(self, caller: Caller) -> Member:
        if caller not in self._members:
            raise Refusal(Code.CHAIN_EXPIRED, f"{caller.chain.path} has been ended")
        return self._members[caller]

    @asynccontextmanager
    async def delegating(
        self, parent: Member, order: Order, *, confined: bool, profile: str | None = None
    ) -> AsyncIterator[Member]:
        """A sub-agent that is in the journal. It is ended again if the block raises."""
        # It takes its place before anything is awaited.
        child = self._admit(parent, order, confined, profile or parent.caller.profile)
        try:
            await self._issue_placeholders(child)
            chain = child.caller.chain
            given = {"agent": chain.path, "link": chain.id, "expires_at": chain.expires_at}
            given |= {"confined": confined, "sandbox": child.caller.sandbox}
            # Apart, since the journal drops a member that is too large.
            detail = {"delegated": given, "grant": chain.links[-1].grant.to_claims()}
            await self.record(parent, "POST", order.name, 201, detail)
            self.member(child.caller)  # raises if it was ended meanwhile
            yield child
        except BaseException:
            self.end(child)
            raise

    def end(self, member: Member) -> None:
        """With all its descendants, and their open requests."""
        if member.parent and not member.ended.is_set():
            member.parent.children.remove(member)
            for each in (member, *member.descendants()):
                each.ended.set()
                self.sidecar.detach(each.caller)
                del self._members[each.caller]

    async def record(
        self, actor: Member, method: str, name: str, status: int, detail: Mapping[str, object]
    ) -> None:
        decision_id = _decision(actor, None, method, f"/delegates/{name}", detail)
        recorder = actor.caller.standing.recorder
        recorder.outcome(decision_id, status=status, bytes_sent=0, bytes_received=0)
        await self.broker.flushed()

    def record_refusal(self, actor: Member, refusal: Refusal) -> None:
        """For a request that did not come through the gate."""
        detail = {"reason": refusal.reason}
        refusal.decision_id = _decision(actor, refusal.code, "POST", "/delegates", detail)
        actor.caller.tally(refusal, "POST", f"{DESK_HOST}:80")

    def follow(self, root: Held, config: Config) -> dict[Member, Held]:
        """Each member's chain below a new `root`. Nothing changes until `switch`."""
        now, chains = self._clock(), {self.root: root}
        for parent in (self.root, *self.root.descendants()):
            for child in parent.children:
                chains[child] = self._signed_again(child, parent, chains[parent], config, now)
        return chains

    def switch(self, chains: Mapping[Member, Held], config: Config) -> None:
        self.config = config
        for member, held in chains.items():
            member.held = held
            self._mask_proxy_login(member)

    def _mask_proxy_login(self, member: Member) -> None:
        """It is sent for every agent, so it is every agent's own."""
        if (proxy := self.config.upstream.proxy) and proxy.credentials:
            member.caller.placeholders.scrubber.grant([proxy.credentials])

    def _admit(self, parent: Member, order: Order, confined: bool, profile: str) -> Member:
        now, config, above = self._clock(), self.config, self.member(parent.caller).held
        self._check_room(parent, now)
        grant = _grant(order, parent, above, config)
        if order.keys:
            wanted = claimed(grant, above.chain.links[-1].grant)
            delegated = above.chain.links[len(self.root.held.chain.links) :]
            check_cost(wanted, (link.grant for link in delegated))
            check_delegation(above.chain, config.agents, order.name, wanted, order.ttl, now)
        lives = [order.ttl, None if order.keys else config.agents[order.name].ttl]
        ttl = min((life for life in lives if life is not None), default=None)
        held = extend(above, order.name, grant, ttl, now, unverified=_is_marked(order, config))
        require_floor(config, held.chain, parent.caller.isolation, "this sandbox")
        if self.broker.revoked(held.chain):
            reason = f"{held.chain.path} has been revoked"
            raise Refusal(Code.CHAIN_REVOKED, reason, "stop this work")
        self._open_account(Payer.of(held.chain))

        its = parent.caller
        sandbox = os.urandom(6).hex() if confined else its.sandbox
        placeholders = Placeholders(self.broker.secrets)
        if self._apart:
            placeholders.keep_apart()
        caller = Caller(sandbox, held.chain, placeholders, its.launched_by, its.runtime)
        caller.isolation, caller.profile = its.isolation, profile
        configured, deadline = None if order.keys else order.name, ttl and int(now) + ttl
        child = Member(caller, held, configured, parent, order, deadline, confined)
        self._mask_proxy_login(child)
        if not confined:
            child.password, child.address = self.sidecar.delegate(its, caller), parent.address
        parent.children.append(child)
        self._members[caller] = child
        return child

    def _check_room(self, parent: Member, now: float) -> None:
        if self.at_gateway:
            raise _refused(
                "a gateway's workers share no sub-agents, so none can be made here",
                "ask the launcher for another credential, from `exeat credential new`",
            )
        limits = self.config.limits
        for member in list(self.root.descendants()):
            if not member.confined and now >= member.held.chain.expires_at:
                self.end(member)
        if parent.depth >= limits.delegation_depth:
            raise _refused(
                f"sub-agents may be {limits.delegation_depth} deep, and {parent.held.chain.path} "
                f"is at {parent.depth}",
                "delegate from nearer the root, or ask the operator to raise "
                "limits.delegation_depth",
            )
        if len(self._members) > limits.delegates:
            raise _refused(
                f"{limits.delegates} sub-agents may be alive at once",
                "end one with DELETE /delegates/NAME, or ask the operator to raise "
                "limits.delegates",
            )
        earned = max(0.0, now - self._credit_at) * A_SECOND
        self._credit, self._credit_at = min(BURST, self._credit + earned), now
        if self._credit < 1:
            reason = f"after {BURST} sub-agents, {A_SECOND} may be asked for each second"
            raise Refusal(Code.RATE_LIMITED, reason, "try again shortly", retry_after=1)
        self._credit -= 1

    def _open_account(self, payer: Payer) -> None:
        if payer not in self._accounts and len(self._accounts) >= MAX_ACCOUNTS:
            reason = f"one launch may have {MAX_ACCOUNTS} sub-agents of different name or budget"
            raise _refused(reason, "use a name again")
        self._accounts.add(payer)

    async def _issue_placeholders(self, child: Member) -> None:
        try:
            await child.caller.placeholders.issue(sorted(child.caller.chain.secrets))
        except ExeatError as error:
            note(f"warning: {error}")  # it names the source, which is not for the agent
            reason = "one of the sub-agent's secrets can't be read"
            raise Refusal(Code.SECRET_UNAVAILABLE, reason, "tell the operator") from None

    def _signed_again(
        self, child: Member, parent: Member, above: Held, config: Config, now: float
    ) -> Held:
        """One that can't follow expires. Its old chain would keep the parent's old rights."""
        try:
            # A revoked link must not come back under a new id.
            if child.order and not self.broker.revoked(child.held.chain):
                grant = _grant(child.order, parent, above, config)
                ttl = child.deadline and child.deadline - int(now)
                marked = _is_marked(child.order, config)
                held = extend(above, child.order.name, grant, ttl, now, unverified=marked)
                require_floor(config, held.chain, child.caller.isolation, "this sandbox")
                return held
        except Refusal:
            pass
        return Held(child.held.chain.ended(now), child.held.key)


def _grant(order: Order, parent: Member, above: Held, config: Config) -> Grant:
    inherited = above.chain.links[-1].grant
    if order.keys:
        # Anywhere in the tree, since a team's Rego may go by `agent.name`.
        if order.name.lower() in map(str.lower, config.agents):
            raise _refused(
                f"{order.name} is the name of a configured agent",
                "choose another; `exeat run --agent NAME` alone starts a configured child",
            )
        return order.grant(config, inherited)
    agent = config.agents.get(order.name)
    if agent is None or parent.configured is None or agent.parent != parent.configured:
        raise _refused(
            f"{above.chain.path} has no configured child {order.name[:80]!r}",
            "give a new agent its rights with --allow or --grant",
        )
    return agent.grant(inherited.allow)


def _is_marked(order: Order, config: Config) -> bool:
    """Any other sub-agent has its parent's trust, since this process makes and keeps its key."""
    return not order.keys and config.agents[order.name].trust != "verified"


def _decision(
    actor: Member, code: Code | None, method: str, path: str, detail: Mapping[str, object]
) -> str:
    return actor.caller.standing.recorder.decision(
        code=code, protocol="http", method=method, host=DESK_HOST, port=80, path=path, detail=detail
    )


def _refused(reason: str, hint: str) -> Refusal:
    return Refusal(Code.DELEGATION_REFUSED, reason, hint)
