"""All that the sidecar sees of a broker. Every method is called on the event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from broker.chains import Chain
from policies.errors import Code, Refusal
from tokenizer.store import SecretStore


@dataclass(frozen=True, slots=True)
class Context:
    """What all of a caller's records share. It is written once, and not with each of them."""

    chain: Chain
    sandbox: str
    launched_by: str
    policy_revision: str
    runtime: str
    isolation: str = "none"
    profile: str = ""  # NAME@VERSION


@dataclass(frozen=True, slots=True)
class Petition:
    """A held request, as an approver is shown it. The agent chose most of this text."""

    context: Context
    summary: str
    method: str
    url: str  # before the swap, and with its query
    secrets: tuple[str, ...]
    asks: tuple[str, ...]  # the rules that hold it
    body: bytes  # its start
    body_is_whole: bool
    likeness: str  # shared by the requests that an approval for a time also covers


@dataclass(frozen=True, slots=True)
class Approval:
    id: str
    by: str


class Declined(Refusal):
    """A person said no. Who it was goes to the journal, and not to the agent."""

    def __init__(self, answer: Approval, why: str) -> None:
        reason = "a person denied this request" + (f": {why}" if why else "")
        super().__init__(Code.APPROVAL_DENIED, reason, "do not send it again unchanged")
        self.answer = answer


@dataclass(frozen=True, slots=True)
class Balance:
    """One meter of one account, in its present window."""

    agent: str  # the account's path
    meter: str  # one of `policies.budgets.METERS`, as the ledger counts it
    used: int  # by the agent and all below it
    limit: int | None  # its own cap, with top-ups
    left: int | None  # an ancestor may have less
    per: str
    resets: str | None  # RFC 3339, in UTC


class SecretUsed(Protocol):
    """What the journal keeps of a secret: never its value."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> object:
        """Recorded as `str(source)`."""

    @property
    def version(self) -> str | int | None: ...


class Allowance(Protocol):
    """A chain's claim on the budgets of all its accounts. Charge bytes before passing them on.

    The coroutines raise `Refusal`: BUDGET_SPENT, BUDGET_RESERVED, RATE_LIMITED, LEDGER_FAILED or
    DISK_FULL. When they raise or are cancelled, nothing has been charged.
    """

    def spend(self, sent: int, received: int) -> bool:
        """Charge every account from the open block, or charge nothing and return False."""

    async def spend_waiting(self, sent: int, received: int) -> None:
        """Reserve more and charge it, waiting for bandwidth, and a little for others' blocks."""

    def admit(self, size: int) -> bool:
        """Count a request if the open blocks hold it and `size` bytes to send, or return False."""

    async def admit_waiting(self, size: int) -> None:
        """Count a request, or refuse unless every account could cover it and `size` bytes."""


class Tab(Protocol):
    """What one sandbox has used of the compute meters. It states totals, so none counts twice."""

    async def charge(self, totals: Mapping[str, int]) -> None:
        """Charge every account, then raise BUDGET_SPENT if one has nothing left. Or a 503."""

    async def close(
        self, totals: Mapping[str, int], context: Context, ending: Mapping[str, object]
    ) -> None:
        """Settle, and write the sandbox's `usage` record. Never raises."""


class Recorder(Protocol):
    """Writes one context's records. Both methods only append to a buffer, and never raise."""

    def decision(
        self,
        *,
        code: Code | None,
        protocol: str,
        method: str,
        host: str,
        port: int,
        path: str,
        query: Sequence[str] = (),
        secrets: Sequence[SecretUsed] = (),
        detail: Mapping[str, object] | None = None,
    ) -> str:
        """Record an allow (`code` is None) or a refusal, and return the decision's id.

        `query` holds the names of parameters, never their values. `detail` is any JSON.
        """

    def outcome(
        self,
        decision_id: str,
        *,
        status: int | None,
        bytes_sent: int,
        bytes_received: int,
        code: Code | None = None,
        refused: bool = False,
        scrubbed: bool = False,
        address: str = "",
    ) -> None:
        """Record how an allowed request ended.

        `refused` says that a later phase refused it before anything was sent, so its row is a deny.
        """


class Broker(Protocol):
    @property
    def secrets(self) -> SecretStore: ...

    def allowance(self, chain: Chain) -> Allowance:
        """Ask once for each chain, and keep the result."""

    async def release(self, chain: Chain) -> None:
        """Its agent has ended: give back its blocks, and forget it. Never raises."""

    def tab(self, chain: Chain) -> Tab:
        """Ask once for each sandbox."""

    async def remaining(self, chain: Chain) -> list[Balance]:
        """Each meter of each account on the chain, root first. May raise a 503 `Refusal`."""

    def recorder(self, context: Context) -> Recorder:
        """Ask once for each context, and keep the result."""

    def record(self, act: str, members: Mapping[str, object]) -> None:
        """Something other than a request that this process did. It only appends to a buffer."""

    def flushed(self, at_once: bool = False) -> asyncio.Future[None]:
        """Resolves when all records so far have reached the OS. Each caller gets its own future.

        Fails with JOURNAL_FAILED or DISK_FULL. Call it in the same loop turn as `decision`.
        Unless `at_once`, the write waits for the turn's end, and serves all who ask until then.
        """

    async def approval(self, petition: Petition) -> Approval:
        """Wait for a person's yes, or raise a `Refusal`. Cancelling withdraws the petition."""

    def revoked(self, chain: Chain) -> bool:
        """From memory. Raises a 503 `Refusal` when that memory is too old to trust."""

    def on_revocation(self, callback: Callable[[], None]) -> None:
        """Call `callback` within a second of any process changing what is revoked."""

    def healthy(self) -> bool:
        """Whether the journal, the ledger and the revocation list all work just now."""
