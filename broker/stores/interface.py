"""All that the broker service sees of its stores. See `docs/stores.md`.

Every method blocks and is thread-safe. A store that fails raises a 503 `Refusal`, and works again
by itself once it is back. Bad input raises `ExeatError`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from broker.accounts import Account
from broker.approvals import Answer, Case
from broker.config import AgentConfig
from broker.interface import Balance
from broker.leases import Granted, Lease, Payer, Renewal
from broker.reckoning import Alert
from broker.revocations import Revocation
from broker.scope import Scope
from policies.errors import Refusal

EVERYTHING = Scope()
REVOCATIONS = "revocations"  # a topic: the list has changed; the message is {}
APPROVALS = "approvals"  # a topic: these writers' cases have changed, as {"writers": [...]}

type Message = dict[str, Any]


class Renewed(NamedTuple):
    granted: dict[str, Granted]  # by meter; empty if refused
    alerts: tuple[Alert, ...] = ()  # each is given once: record it as a `budget_warning`
    refusal: Refusal | None = None  # `Lapsed`, `BadClaim` or `Unavailable`


class Total(NamedTuple):
    """One meter of one account in one window, with all below it."""

    issuer: str
    project: str
    path: str
    meter: str
    used: int  # with forfeits, recorded or not
    window: str = "total"


class Books(NamedTuple):
    """The ledger at one instant, to set against the log."""

    totals: list[Total]
    leases: list[Lease]  # those that are open; `ceiling - spent` is the block
    forfeits: list[Lease]  # charged, and not known to be in the log yet

    def within(self, scope: Scope) -> "Books":
        """What `scope` covers, in order."""
        return Books(
            sorted(t for t in self.totals if scope.covers(t.issuer, t.project, t.path)),
            sorted(x for x in self.leases if scope.covers(x.issuer, x.project, x.path)),
            sorted(x for x in self.forfeits if scope.covers(x.issuer, x.project, x.path)),
        )


class Ledger(Protocol):
    def renew(self, writer: str, renewals: Sequence[Renewal]) -> list[Renewed]:
        """An answer for each, in order; one's failure is in its answer, and is not raised.

        The caller vouches that `writer` is the asker's, and each `payer` from a verified chain.
        """

    def balances(self, payer: Payer) -> list[Balance]:
        """Each meter of each account on the chain, root first."""

    def accounts(
        self, scope: Scope = EVERYTHING, agents: Mapping[str, AgentConfig] | None = None
    ) -> list[Account]:
        """Parents first. With `scope.project`, its `agents` are shown with today's limits."""

    def top_up(
        self, account: Account, amounts: Mapping[str, int], *, by: str, reason: str = ""
    ) -> None:
        """Raise caps of `account`, by meter, for the window in which it was listed."""

    def forfeit(self) -> list[Lease]:
        """Charge ended writers' blocks in full. Returns those that the caller must now record."""

    def recorded(self, forfeits: Sequence[Lease]) -> None:
        """These are in the log now. Until this is said, a crash hands them to another replica."""

    def books(self, scope: Scope = EVERYTHING, *, windows: bool = False) -> Books:
        """Totals over all time; with `windows`, also for each month, day and hour that is kept."""


class Presence(NamedTuple):
    id: str  # 16 hex digits, as a local writer's
    identity: str  # the sidecar identity that registered it
    state: Literal["alive", "lapsed", "left"]
    registered: float
    seen: float
    ttl: float


class Writers(Protocol):
    def register(self, identity: str, ttl: float = 60) -> Presence:
        """A new writer, which lapses after `ttl` seconds in which it could beat and did not."""

    def get(self, writer: str) -> Presence | None:
        """One that has ended is still known, so that it can ship the rest of its journal."""

    def heartbeat(self, writer: str, identity: str) -> None:
        """Raises `Lapsed` unless it is alive and that identity's."""

    def leave(self, writer: str, identity: str) -> None:
        """Blocks that it has not settled are forfeited. Does nothing to another's writer."""

    def alive(self) -> list[Presence]: ...

    def lapse(self) -> list[str]:
        """Give up the silent. Time in which nobody called this, every few seconds, is forgiven."""


class Revocations(Protocol):
    def version(self) -> str:
        """Changes with the list. It is cheap, always current, and compared only for equality."""

    def current(self, scope: Scope = EVERYTHING) -> tuple[str, list[Revocation]]:
        """The version and the list, oldest first. For sidecars use no scope: links cross them."""

    def revoke(self, project: str, path: str, *, by: str, issuer: str = ...) -> bool:
        """Cut off `path` and all below it. Returns False if it was revoked already."""

    def revoke_link(
        self, project: str, link: str, *, by: str, issuer: str = "", agent: str = ""
    ) -> bool:
        """Cut off every chain that has this link, for good. All but the id is only a label."""

    def unrevoke(self, project: str, path: str, *, by: str, issuer: str = ...) -> bool:
        """Undo `revoke` of exactly this path. Returns False if there was nothing to undo."""


class Approvals(Protocol):
    def file(self, case: Case, max_pending: int) -> Answer | None:
        """Store `case`, unless an approval for a time answers it. Filing it twice is harmless."""

    def unanswered(self, writer: str) -> set[str]: ...

    def close(self, writer: str, case_id: str) -> Answer | None:
        """Take the answer to a case that `writer` holds, if any. None can be given afterwards."""

    def tidy(self, writer: str = "", holding: Sequence[str] = ()) -> None:
        """Remove cases that nobody holds: `writer` holds only these, and an ended one none."""

    def cases(self, scope: Scope = EVERYTHING) -> list[Case]:
        """Requests that wait, and approvals for a time that still hold, oldest first."""

    def find(self, case_id: str, scope: Scope = EVERYTHING) -> Case:
        """One outside `scope` raises the same error as one that does not exist."""

    def approve(
        self, case_id: str, *, by: str, seconds: int = 0, scope: Scope = EVERYTHING
    ) -> Case: ...

    def deny(
        self, case_id: str, *, by: str, reason: str = "", scope: Scope = EVERYTHING
    ) -> Case: ...


class Paper(NamedTuple):
    id: str
    body: dict[str, Any]
    version: int  # above 0, and new at each write; compared only for equality
    expires: float | None


class Papers(Protocol):
    """Small durable JSON documents. One that has expired does not exist."""

    def get(self, kind: str, id: str) -> Paper | None: ...

    def put(
        self,
        kind: str,
        id: str,
        body: Mapping[str, Any],
        *,
        expires: float | None = None,
        if_version: int | None = None,
    ) -> Paper | None:
        """Returns None, and changes nothing, unless `if_version` matches. 0 matches absence."""

    def delete(self, kind: str, id: str, *, if_version: int | None = None) -> Paper | None:
        """Returns what it removed. Of callers that race, one gets it."""

    def list(
        self, kind: str, *, prefix: str = "", after: str = "", limit: int | None = None
    ) -> list[Paper]:
        """In the order of their ids' bytes."""


class Events(Protocol):
    """Hints between replicas. One may be lost, so whoever waits for one also polls."""

    def publish(self, topic: str, message: Message) -> None:
        """Reaches this replica too. A store's failure is not raised."""

    def subscribe(self, topic: str, callback: Callable[[Message], object]) -> Callable[[], None]:
        """`callback` runs on another thread, and must not block. Returns what cancels it."""
