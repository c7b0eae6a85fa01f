"""The gate's phases, from identifying a request to swapping its secrets. `Exchange` relays it."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from broker.chains import Chain
from broker.interface import Broker, Context
from policies.addresses import permitted
from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from policies.policy import Policy
from policies.questions import Question
from sidecar.caller import Caller, Standing
from sidecar.config import Limits
from sidecar.dialler import Dialler
from sidecar.entry import Entry, unidentified
from sidecar.gate import reasons
from sidecar.gate.bodies import Prefix
from sidecar.gate.crediting import drafted, swapped
from sidecar.gate.ends import Route, Upload
from sidecar.gate.fly import unseal
from sidecar.gate.holding import hold
from sidecar.gate.judging import Allowed, Denied, decide
from sidecar.gate.messages import Outgoing, ReplyHead, RequestHead, Worded
from sidecar.gate.parse import NOT_TRAILERS, Request, parse_request, parse_tunnel
from sidecar.gate.precedent import Precedent
from sidecar.gate.records import Records, as_refusal
from sidecar.nobody import is_nobody
from sidecar.subject import subject_of
from tokenizer.config import binds
from tokenizer.draft import Draft
from tokenizer.finder import Header
from tokenizer.secret import Secret

DESK_HOST = "exeat.internal"

type Answer = tuple[ReplyHead, bytes]
type Desk = Callable[[Caller, Request, Prefix], Awaitable[Answer]]
"""Answers requests to `DESK_HOST`, which never leave. It may raise a `Refusal`."""


@dataclass(slots=True)
class Leave:
    """An allowed request whose decision is in the journal: what to send, and where."""

    allowed: Allowed
    decision_id: str
    route: Route
    outgoing: Outgoing
    secrets: Mapping[str, Secret]
    draft: Draft | None = None  # if a credential has signed or edited it


class Gate:
    def __init__(
        self,
        broker: Broker,
        dialler: Dialler,
        limits: Limits,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.broker = broker
        self.dialler = dialler
        self.limits = limits
        self.clock = clock
        self.records = Records()
        self.desk: Desk | None = None
        self.draining = False
        broker.secrets.post = self._post

    async def admit(
        self, entry: Entry, head: RequestHead | None, upload: Upload, login: bytes = b""
    ) -> Leave | Answer:
        """Give leave, or raise a `Refusal` that is already recorded. A tunnel has no `head`.

        It has a `login` if its engine has read the password with which the client logs in.
        """
        caller, request, allowed, last = entry.caller, None, None, entry.last
        store, holder = self.broker.secrets, caller.holder
        if last and not (head and last.covers(head, caller.standing)):
            last = None
        try:
            request = last.allowed.request if last else self._parse(entry, head, login)
            self._check_caller(caller)
            if request.sealed and head:
                await unseal(store, caller.standing.chain, request, head)
            if request.endpoint.host == DESK_HOST and head and self.desk:
                return await self.desk(caller, request, upload.prefix)
            allowed = last.allowed if last else await decide(caller, request, upload.prefix)
            if allowed.decision.asks:
                allowed.approval = await hold(self.broker, allowed, upload)
                allowed = await self._renewed(caller, allowed)
            secrets = {}
            for name in allowed.found.secrets:
                secret = secrets[name] = store.cached(name, holder) or await store.get(name, holder)
                if secret.hosts is not None and not binds(secret.hosts, request.endpoint):
                    raise reasons.misuse(name, request.endpoint)
            size = request.size + (request.length or 0) or 1
            if not allowed.standing.allowance.admit(size):
                await allowed.standing.allowance.admit_waiting(size)
        except Exception as error:
            refusal = as_refusal(error)
            if allowed and not isinstance(refusal, Denied):
                refusal = Denied(refusal, allowed.question, allowed.decision)
            raise self.refuse(entry, refusal, request or head) from None

        decision_id = self.records.allow(allowed, secrets)
        try:
            # No DNS query or packet leaves before this. A lone request has no others to wait for.
            await self.broker.flushed(len(caller.exchanges) == 1)
            endpoint = request.endpoint
            if not (answers := self.dialler.known(endpoint)):
                answers = await self.dialler.resolve(endpoint, caller.lookups)
            route = self._route(caller, allowed, answers)
            if last and last.secrets == secrets:
                return Leave(allowed, decision_id, route, last.outgoing, secrets)
            outgoing = swapped(allowed, secrets, store.scrubber)
            leave = Leave(allowed, decision_id, route, outgoing, secrets)
            if allowed.found.acting or request.carried:  # never a precedent: no signature is reused
                await self._sign(leave, upload)
            elif head and not allowed.approval and not allowed.found.further:
                entry.last = Precedent(head, allowed, secrets, outgoing)
            return leave
        except Exception as error:
            refusal = as_refusal(error)
            self.records.settle(caller, allowed, decision_id, refusal, refusal.code.status)
            raise Worded(refusal, decision_id, request.wording) from None

    async def review(self, caller: Caller, leave: Leave, address: str) -> None:
        """Raise unless `leave` would still be given. Called after a wait, and on any change."""
        if leave.allowed.standing is caller.standing:
            return self._check_chain(caller.standing)
        allowed = await self._renewed(caller, leave.allowed)
        if not self._may_dial(allowed, address):
            raise reasons.address_refusal(leave.route.endpoint, address)
        leave.allowed = allowed
        return None

    def refuse(
        self, entry: Entry, error: Exception, known: Request | RequestHead | None = None
    ) -> Refusal:
        """Record a refusal, with as much as is `known` of the request."""
        request = known if isinstance(known, Request) else Request.unparsed(entry, known)
        return self.records.refuse(entry.caller, request, as_refusal(error))

    def trailers(self, caller: Caller, leave: Leave, fields: Sequence[Header]) -> list[Header]:
        """Some servers read these as headers, and they come too late to be judged as such."""
        endpoint = leave.route.endpoint
        return [
            field
            for field in fields
            if field[0].lower() not in NOT_TRAILERS
            and not caller.placeholders.find(endpoint, [field], b"").foreign
        ]

    async def tunnel_for(self, caller: Caller, target: Endpoint) -> Literal["tcp", "tls"] | None:
        """The opaque tunnel that policy would open, if any. This tells; only `admit` permits."""
        judge = caller.standing.judge
        for protocol in ("tcp", "tls") if target.host != DESK_HOST else ():
            question = Question(protocol, *target)
            try:
                if (judge.cached(question) or await judge.decide(question)).allow:
                    return protocol
            except Refusal:
                break  # the request inside will meet the same fault, and be told of it
        return None

    def stand(self, caller: Caller, chain: Chain, policy: Policy) -> Standing:
        """What `chain` comes to under `policy`."""
        subject = subject_of(
            chain, caller.sandbox, caller.runtime, caller.launched_by, caller.isolation
        )
        context = Context(
            chain=chain,
            sandbox=caller.sandbox,
            launched_by=caller.launched_by,
            policy_revision=policy.revision,
            runtime=caller.runtime,
            isolation=caller.isolation,
            profile=caller.profile,
        )
        allowance, recorder = self.broker.allowance(chain), self.broker.recorder(context)
        return Standing(
            chain, context, policy.judge(subject), allowance, recorder, chain.expires_at
        )

    # What no cache may answer.

    def _check_caller(self, caller: Caller) -> None:
        if self.draining:
            raise Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down", retry_after=1)
        if len(caller.exchanges) > self.limits.connections:
            raise too_many(self.limits.connections)
        if caller.futility.debt:
            caller.futility.check(self.clock())
        self._check_chain(caller.standing)

    def _check_chain(self, standing: Standing) -> None:
        chain = standing.chain
        if self.clock() >= standing.expires_at:
            if is_nobody(chain):
                raise Refusal(Code.NOT_BOUND, "this sandbox has no agent", "attach or bind one")
            raise Refusal(Code.CHAIN_EXPIRED, f"{chain.path} has expired", "start the agent again")
        if self.broker.revoked(chain):
            raise Refusal(Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work")

    async def _renewed(self, caller: Caller, allowed: Allowed) -> Allowed:
        """The same request, allowed under the standing that the caller has now."""
        while allowed.standing is not caller.standing:
            approval = allowed.approval
            allowed = await decide(caller, allowed.request, None)
            allowed.approval = approval
            if allowed.decision.asks and not approval:
                raise Refusal(
                    Code.APPROVAL_REQUIRED, "this request now needs approval", "send it again"
                )
        self._check_chain(caller.standing)
        return allowed

    # Phases 1 and 2: identify, and parse.

    def _parse(self, entry: Entry, head: RequestHead | None, login: bytes) -> Request:
        if entry.keyring:
            raise unidentified()
        if head is None:
            return parse_tunnel(entry, login)
        if entry.sealed:
            head.headers = [*entry.sealed, *head.headers]
        return parse_request(head, self.limits.header_bytes, entry)

    # Phases 6 and 7: check what the name resolved to, and swap.

    def _route(self, caller: Caller, allowed: Allowed, answers: Sequence[str]) -> Route:
        if allowed.route and allowed.route.answers is answers:
            return allowed.route
        endpoint = allowed.request.endpoint
        addresses = [address for address in answers if self._may_dial(allowed, address)]
        if not addresses:
            raise reasons.address_refusal(endpoint, answers[0])
        self.dialler.refuse_own(addresses, endpoint.port)
        tls = allowed.request.protocol == "https"
        allowed.route = Route(endpoint, tls, addresses, (endpoint, tls, caller), answers)
        return allowed.route

    def _may_dial(self, allowed: Allowed, address: str) -> bool:
        endpoint = allowed.request.endpoint
        if address == endpoint.host and self.dialler.leaves_to_proxy(endpoint):
            return True
        return permitted(address, allowed.decision.ranges)

    async def _sign(self, leave: Leave, upload: Upload) -> None:
        outgoing, draft = await drafted(leave.allowed, leave.secrets, leave.outgoing, upload.prefix)
        leave.outgoing, leave.draft = outgoing, draft
        if certificate := draft.certificate:  # such a connection is that identity, and no other
            key = (leave.route.key, certificate)
            leave.route = replace(leave.route, key=key, certificate=certificate)

    async def _post(self, url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, bytes]:
        from sidecar.errands import post

        return await post(self.dialler, url, headers, body)


def too_many(limit: int) -> Refusal:
    return Refusal(
        Code.TOO_MANY_CONNECTIONS,
        f"a sandbox may have {limit} connections or requests open",
        "close some, or ask the operator to raise limits.connections",
        retry_after=1,
    )
