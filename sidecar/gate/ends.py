"""What an engine gives the gate: the two ends of one request. None of these calls may raise."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from policies.hosts import Endpoint
from sidecar.gate.messages import End, Outgoing, ReplyHead
from tokenizer.secret import Secret

if TYPE_CHECKING:
    from sidecar.gate.exchange import Exchange


@dataclass(slots=True)
class Route:
    """Where an allowed request may be sent."""

    endpoint: Endpoint
    tls: bool
    addresses: list[str]  # each was checked; a name, only where a corporate proxy resolves
    key: Hashable = None
    """Equal for routes that may share a connection, if it leads to one of their addresses."""
    answers: Sequence[str] = ()  # all that DNS gave
    certificate: Secret | None = None  # to show the upstream


class Upload(Protocol):
    """The client's request, while the gate considers it."""

    async def prefix(self, size: int) -> bytes:
        """The start of the body: at least `size` bytes, or all that there are."""

    async def abandoned(self) -> None:
        """Returns once the request has ended some other way."""


class Client(Protocol):
    """The sandbox's end."""

    def send(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        """Write part of the reply. A 1xx head comes alone, but raw bytes follow a 101."""

    def cut(self) -> None:
        """End a reply that has begun, so that the client sees an error and not a short body."""

    def pause(self, paused: bool) -> None:
        """Stop or resume reading the request's body."""


class Upstream(Protocol):
    """The far end. It reports with `Exchange.reply`, `.upstream_blocked` and `.upstream_lost`.

    Once it has reported the reply's end or its own loss, the exchange never calls it again, and it
    is not paused.
    """

    address: str

    def begin(self, exchange: "Exchange", request: Outgoing, data: bytes, end: End) -> None: ...

    def send(self, data: bytes, end: End) -> None:
        """Write more of the request's body, or raw bytes after a 101."""

    def pause(self, paused: bool) -> None:
        """Stop or resume reading the reply."""

    def abort(self) -> None:
        """Give the request up, so that the upstream can't take a part of it for the whole."""


class Upstreams(Protocol):
    """One caller's connections."""

    def reuse(self, route: Route, repeatable: bool) -> Upstream | None:
        """An open connection to one of the route's addresses.

        A request that is not `repeatable` fails if the upstream is just closing that connection.
        """

    async def connect(self, route: Route) -> Upstream:
        """A new connection, or a `Refusal`. It may be aborted before `begin`."""
