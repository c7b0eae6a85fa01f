"""The gate's phases, from identifying a request to settling it. `Exchange` does the relaying."""

import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from broker.chains import Chain
from broker.interface import Broker, Context
from policies.addresses import permitted
from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from policies.policy import Policy
from policies.questions import Decision, Git, Question
from sidecar.caller import Caller, Entry, Standing
from sidecar.config import Limits
from sidecar.dialler import Dialler
from sidecar.gate import git, reasons
from sidecar.gate.ends import Route
from sidecar.gate.messages import Outgoing, RequestHead
from sidecar.gate.parse import Request, parse_request, parse_tunnel, query_names
from sidecar.metrics import Metrics
from sidecar.subject import subject_of
from tokenizer.placeholders import Found
from tokenizer.secret import Secret
from tokenizer.swap import swap

log = logging.getLogger("exeat")


@dataclass(slots=True)
class Allowed:
    """A request to which the policy said yes, under one standing."""

    standing: Standing
    request: Request
    found: Found
    question: Question
    decision: Decision


@dataclass(slots=True)
class Leave:
    """An allowed request whose decision is in the journal: what to send, and where."""

    allowed: Allowed
    decision_id: str
    route: Route
    outgoing: Outgoing


class _Denied(Refusal):
    """A refusal that has more to put in the record."""

    def __init__(self, refusal: Refusal, detail: dict[str, object]) -> None:
        super().__init__(refusal.code, refusal.reason, refusal.hint)
        self.detail = detail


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
        self.metrics = Metrics()
        self.draining = False

    async def admit(self, entry: Entry, head: RequestHead | None, prefix: git.Prefix) -> Leave:
        """Give leave, or raise a `Refusal` that is already recorded. A tunnel has no `head`."""
        caller, request = entry.caller, None
        try:
            entry.identify(head.headers if head else [])
            max_head = self.limits.header_bytes
            request = parse_request(head, max_head, entry) if head else parse_tunnel(entry)
            self._check_room(caller)
            allowed = await self._decide(caller, request, await self._git(request, prefix))
            await self._reserve(allowed)
            secrets = await self._fetch(allowed)
        except Exception as error:
            raise self.refuse(entry, error, request or head) from None

        decision_id = self._record(allowed, secrets)
        try:
            await self.broker.flushed()  # no DNS query or packet leaves before this
            route = await self._resolve(allowed)
            return Leave(allowed, decision_id, route, self._swap(allowed, secrets))
        except Exception as error:
            refusal = as_refusal(error)
            self.settle(caller, allowed, decision_id, refusal, refusal.code.status)
            raise refusal from None

    async def review(self, caller: Caller, leave: Leave, address: str) -> None:
        """Raise unless `leave` would still be given. Called after a wait, and on any change."""
        while leave.allowed.standing is not caller.standing:
            before = leave.allowed
            allowed = await self._decide(caller, before.request, before.question.git)
            if not self._may_dial(allowed, address):
                raise reasons.address_refusal(before.request.endpoint, address)
            leave.allowed = allowed
        self._check_chain(caller.standing)

    async def tunnel_for(self, caller: Caller, target: Endpoint) -> Literal["tcp", "tls"] | None:
        """The opaque tunnel that policy would open, if any. This tells; only `admit` permits."""
        judge = caller.standing.judge
        for protocol in ("tcp", "tls"):
            question = Question(protocol, *target)
            try:
                if (judge.cached(question) or await judge.decide(question)).allow:
                    return protocol
            except Refusal:
                break  # the request inside will meet the same fault, and be told of it
        return None

    def stand(self, caller: Caller, chain: Chain, policy: Policy) -> Standing:
        """What `chain` comes to under `policy`."""
        subject = subject_of(chain, caller.sandbox, caller.runtime, caller.launched_by)
        context = Context(
            chain=chain,
            sandbox=caller.sandbox,
            launched_by=caller.launched_by,
            policy_revision=policy.revision,
            runtime=caller.runtime,
        )
        return Standing(
            chain,
            policy.judge(subject),
            self.broker.allowance(chain),
            self.broker.recorder(context),
        )

    # Phase 3: decide.

    def _check_room(self, caller: Caller) -> None:
        if self.draining:
            raise Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down", retry_after=1)
        if len(caller.exchanges) > self.limits.connections:
            raise too_many(self.limits.connections)

    def _check_chain(self, standing: Standing) -> None:
        chain = standing.chain
        if self.clock() >= chain.expires_at:
            raise Refusal(Code.CHAIN_EXPIRED, f"{chain.path} has expired", "start the agent again")
        if self.broker.revoked(chain):
            raise Refusal(Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work")

    async def _git(self, request: Request, prefix: git.Prefix) -> Git | None:
        step = git.recognise(request)
        if step and step.updates is None:
            step = await git.read_push(step, request.content_encoding, prefix)
        return step

    async def _decide(self, caller: Caller, request: Request, step: Git | None) -> Allowed:
        standing = caller.standing
        self._check_chain(standing)
        found = caller.placeholders.find(request.endpoint, request.headers, request.query or b"")
        question = request.question(found.secrets, found.foreign, step)
        if found.secrets and (refusal := reasons.credential_refusal(found.misused, question)):
            raise _Denied(refusal, {"placeholders": found.secrets})
        decision = standing.judge.cached(question) or await standing.judge.decide(question)
        if not decision.allow:
            refusal = reasons.policy_refusal(standing.judge.subject, question, decision)
            detail = _detail(question, decision)
            raise _Denied(
                refusal, detail | {"placeholders": found.secrets, "foreign": found.foreign}
            )
        return Allowed(standing, request, found, question, decision)

    # Phase 4: reserve budget, and have the secrets at hand.

    async def _reserve(self, allowed: Allowed) -> None:
        size = allowed.request.size + (allowed.request.length or 0) or 1
        if not allowed.standing.allowance.has(size):
            await allowed.standing.allowance.require(size)

    async def _fetch(self, allowed: Allowed) -> dict[str, Secret]:
        store = self.broker.secrets
        return {name: store.cached(name) or await store.get(name) for name in allowed.found.secrets}

    # Phase 5: record.

    def _record(self, allowed: Allowed, secrets: dict[str, Secret]) -> str:
        request = allowed.request
        return allowed.standing.recorder.decision(
            code=None,
            protocol=request.protocol,
            method=request.methods[0] or "CONNECT",
            host=request.endpoint.host,
            port=request.endpoint.port,
            path=request.path,
            query=query_names(request.query) if request.query else (),
            secrets=list(secrets.values()),
            detail=_detail(allowed.question, allowed.decision),
        )

    def refuse(
        self, entry: Entry, error: Exception, known: Request | RequestHead | None = None
    ) -> Refusal:
        """Record a refusal, with as much as is `known` of the request."""
        refusal = as_refusal(error)
        request = known if isinstance(known, Request) else Request.unparsed(entry, known)
        detail = refusal.detail if isinstance(refusal, _Denied) else {}
        refusal.decision_id = entry.caller.standing.recorder.decision(
            code=refusal.code,
            protocol=request.protocol,
            method=request.methods[0] or "CONNECT",
            host=request.endpoint.host,
            port=request.endpoint.port,
            path=request.path,
            query=query_names(request.query or b""),
            detail={"reason": refusal.reason} | {key: v for key, v in detail.items() if v},
        )
        self.metrics.refused[refusal.code] += 1
        if refusal.code is not Code.PROXY_AUTH_REQUIRED:  # many clients wait to be asked
            _tally(entry.caller, refusal, request)
        return refusal

    # Phases 6 and 7: resolve, and swap.

    async def _resolve(self, allowed: Allowed) -> Route:
        endpoint = allowed.request.endpoint
        answers = self.dialler.known(endpoint) or await self.dialler.resolve(endpoint)
        addresses = [address for address in answers if self._may_dial(allowed, address)]
        if not addresses:
            raise reasons.address_refusal(endpoint, answers[0])
        self.dialler.refuse_own(addresses, endpoint.port)
        return Route(endpoint, allowed.request.protocol == "https", addresses)

    def _may_dial(self, allowed: Allowed, address: str) -> bool:
        endpoint = allowed.request.endpoint
        if address == endpoint.host and self.dialler.leaves_to_proxy(endpoint):
            return True
        return permitted(address, allowed.decision.ranges)

    def _swap(self, allowed: Allowed, secrets: dict[str, Secret]) -> Outgoing:
        request = allowed.request
        headers, query = request.headers, request.query or b""
        if secrets:
            scrubber = self.broker.secrets.scrubber
            headers, query = swap(allowed.found, secrets, headers, query, scrubber)
        target = request.path.encode(errors="surrogateescape")
        if request.query is not None:
            target += b"?" + query
        return Outgoing(request.methods[0].encode(), target, headers, request.length)

    # Phase 9: settle.

    def settle(
        self,
        caller: Caller,
        allowed: Allowed,
        decision_id: str,
        refusal: Refusal | None,
        status: int | None,
        sent: int = 0,
        received: int = 0,
        scrubbed: bool = False,
        address: str = "",
    ) -> None:
        code, refused = None, False
        if refusal:
            code, refusal.decision_id = refusal.code, decision_id
            failed = code is Code.CLIENT_CLOSED or code.status in (502, 504)
            refused = not (failed or sent or received)
            if code is not Code.CLIENT_CLOSED:
                _tally(caller, refusal, allowed.request)
        allowed.standing.recorder.outcome(
            decision_id,
            status=status,
            bytes_sent=sent,
            bytes_received=received,
            code=code,
            refused=refused,
            scrubbed=scrubbed,
            address=address,
        )
        self.metrics.settled(code, refused, sent, received)


def as_refusal(error: Exception) -> Refusal:
    """Any error refuses. The text of an unexpected one may hold a secret, so it is not logged."""
    if isinstance(error, Refusal):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal error: %s\n%s", type(error).__name__, frames)
    return Refusal(Code.INTERNAL_ERROR, "the sidecar failed, and has logged where")


def too_many(limit: int) -> Refusal:
    return Refusal(
        Code.TOO_MANY_CONNECTIONS,
        f"a sandbox may have {limit} connections or requests open",
        "close some, or ask the operator to raise limits.connections",
        retry_after=1,
    )


def _detail(question: Question, decision: Decision) -> dict[str, object]:
    detail = decision.detail or {}
    if step := question.git:
        refs = step.updates and [update._asdict() for update in step.updates]
        detail = detail | {"git": {"repo": step.repo, "service": step.service, "refs": refs}}
    if len(question.methods) > 1:
        detail = detail | {"methods": question.methods}
    return detail


def _tally(caller: Caller, refusal: Refusal, request: Request) -> None:
    destination = str(request.endpoint) if request.endpoint.host else ""
    caller.tally(refusal, request.methods[0] or "CONNECT", destination, request.path)
