"""All that the sidecar sees of a broker. Every method is called on the event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from broker.chains import Chain
from policies.errors import Code
from tokenizer.store import SecretStore


@dataclass(frozen=True, slots=True)
class Context:
    """What all of a caller's records share. It is written once, and not with each of them."""

    chain: Chain
    sandbox: str
    launched_by: str
    policy_revision: str
    runtime: str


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

    The coroutines raise `Refusal`: BUDGET_SPENT, BUDGET_RESERVED, LEDGER_FAILED or DISK_FULL.
    When they raise or are cancelled, nothing has been charged.
    """

    def spend(self, sent: int, received: int) -> bool:
        """Charge every account from the open block, or charge nothing and return False."""

    async def spend_waiting(self, sent: int, received: int) -> None:
        """Reserve more and charge it, waiting a little for blocks held elsewhere to come back."""

    def has(self, size: int) -> bool:
        """Whether the open block holds `size` bytes."""

    async def require(self, size: int) -> None:
        """Refuse unless every account could cover `size`. Leaves a block open, maybe a smaller."""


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

    def recorder(self, context: Context) -> Recorder:
        """Ask once for each context, and keep the result."""

    def flushed(self) -> asyncio.Future[None]:
        """Resolves when all records so far have reached the OS. Each caller gets its own future.

        Fails with JOURNAL_FAILED or DISK_FULL. Call it in the same loop turn as `decision`.
        """

    async def approval(self, petition: Petition) -> Approval:
        """Wait for a person's yes, or raise a `Refusal`. Cancelling withdraws the petition."""

    def revoked(self, chain: Chain) -> bool:
        """From memory. Raises a 503 `Refusal` when that memory is too old to trust."""

    def on_revocation(self, callback: Callable[[], None]) -> None:
        """Call `callback` within a second of any process changing what is revoked."""

    def healthy(self) -> bool:
        """Whether the journal, the ledger and the revocation list all work just now."""
