"""The chains that the broker has bound to this process, and how each is named to it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from broker.chains import Chain
from broker.leases import Payer
from broker.remote.wire import Binding, Ref
from policies.errors import Code, Refusal

GRACE = 3600  # seconds past a chain's expiry in which its leases can still be settled


@dataclass(eq=False)
class Seat:
    """One agent's bindings, through all renewals of its chain."""

    users: int = 0
    agents: set[str] = field(default_factory=set)
    """The paths of those who sit here, as against their sub-agents."""
    bindings: dict[str, tuple[str, float]] = field(default_factory=dict)
    """By id: the last link, and its expiry."""
    payers: dict[Payer, Ref] = field(default_factory=dict)
    """The newest chain for each set of accounts."""


class Seats:
    """Bindings are added on threads, and looked up on the event loop."""

    def __init__(self) -> None:
        self._by_link: dict[str, tuple[Seat, str]] = {}
        self._lock = threading.Lock()

    def take(self, seat: Seat | None, binding: Binding, chain: Chain) -> Seat:
        """`seat` is the one that this renews. Two that present one chain file share a seat."""
        last = binding.links[-1]
        with self._lock:
            if seat is None or not seat.users:
                seat = self._by_link[last][0] if last in self._by_link else Seat()
                seat.users += 1
            seat.bindings[binding.id] = last, chain.expires_at
            seat.agents.add(chain.path)
            self._by_link[last] = seat, binding.id
        return seat

    def find(self, links: Sequence[str]) -> tuple[Seat, Ref] | None:
        for depth in range(len(links), 0, -1):
            if found := self._by_link.get(links[depth - 1]):
                return found[0], Ref(binding=found[1], more=tuple(links[depth:]))
        return None

    def ref(self, links: Sequence[str]) -> Ref:
        if found := self.find(links):
            return found[1]
        raise not_bound()

    def any_ref(self) -> Ref:
        """The one that lasts longest."""
        with self._lock:
            live = [(seat.bindings[its][1], its) for seat, its in self._by_link.values()]
        if not live:
            raise not_bound()
        return Ref(binding=max(live)[1])

    def forget_expired(self, now: float) -> None:
        """Renewals leave them, and so does an agent that ends while it is being bound."""
        with self._lock:
            for seat in {seat for seat, _ in self._by_link.values()}:
                for old, (link, expiry) in list(seat.bindings.items()):
                    if expiry + GRACE < now:
                        del seat.bindings[old]
                        self._by_link.pop(link, None)

    def leave(self, seat: Seat) -> list[str]:
        """Returns the bindings that nobody needs any more."""
        with self._lock:
            seat.users = max(0, seat.users - 1)
            if seat.users:
                return []
            bindings, seat.bindings = seat.bindings, {}
            for link, _ in bindings.values():
                self._by_link.pop(link, None)
        return list(bindings)


def not_bound() -> Refusal:
    reason = "this chain is not bound to the sidecar"
    return Refusal(Code.NOT_BOUND, reason, "start the agent again")
