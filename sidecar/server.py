"""The sidecar: one gate, and a doorway for each sandbox that it serves."""

import asyncio
import contextlib
import resource
import socket
import ssl
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from broker.chains import Chain
from broker.interface import Broker
from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from policies.policy import Policy
from sidecar import admin
from sidecar.authority import Authority
from sidecar.caller import Caller
from sidecar.config import Limits, UpstreamConfig
from sidecar.dialler import Dialler
from sidecar.edge.doorway import Doorway
from sidecar.edge.tls import Terminator
from sidecar.engines.choice import EngineName, Engines
from sidecar.gate.exchange import Exchange
from sidecar.gate.phases import Desk, Gate
from sidecar.listeners import Listeners

if TYPE_CHECKING:
    from sidecar.edge.porch import Porch, Usher

FLUSH_SECONDS = 2  # at exit, for clients to take the last bytes of their replies
WANTED_FILES = 65536

_SO_NETNS_COOKIE = 71  # asm-generic/socket.h


class Sidecar:
    """Make it on the running loop, and end it with `drain`."""

    def __init__(
        self,
        broker: Broker,
        policy: Policy,
        authority: Authority,
        upstream: UpstreamConfig,
        limits: Limits,
        engine: EngineName = "auto",
    ) -> None:
        self._own: set[Endpoint] = set()
        self._gate = Gate(broker, Dialler(upstream, limits, broker.secrets, self._own), limits)
        self._policy = policy
        self._terminator = Terminator(authority)
        self._engine = engine
        self._callers: dict[Caller, Doorway] = {}
        self._porches: list[Porch] = []
        self._admin: list[asyncio.Server] = []
        self._reviews: set[asyncio.Task[None]] = set()
        self._clock = asyncio.create_task(self._keep_time())
        broker.on_revocation(self._review_all)
        _raise_file_limit()

    async def attach(
        self, caller: Caller, listeners: Listeners, credential: str | None = None
    ) -> Doorway:
        """Serve `caller` on `listeners`. With a `credential`, each client must show it."""
        doorway = self.lodge(caller, credential)
        self.keep_out(listeners.proxy)
        await doorway.listen(listeners)
        return doorway

    def lodge(self, caller: Caller, credential: str | None) -> Doorway:
        """A doorway with no listener, to which a porch can bring connections."""
        engines = Engines(self._gate, self._engine)
        doorway = Doorway(self._gate, self._terminator, engines, caller, credential)
        self._serve(caller, doorway)
        return doorway

    async def open_porch(
        self,
        keeper: Caller,
        sock: socket.socket,
        usher: "Usher",
        context: Callable[[], ssl.SSLContext],
        *,
        plain: bool,
    ) -> None:
        """Serve many sandboxes on one listener. Strangers' refusals are recorded as `keeper`'s."""
        from sidecar.edge.porch import Porch

        self.lodge(keeper, None)
        self.keep_out(sock)
        porch = Porch(self._gate, keeper, usher, context, plain)
        await porch.listen(sock)
        self._porches.append(porch)

    def delegate(self, parent: Caller, child: Caller) -> str:
        """Serve `child` on its parent's listener. Returns the proxy password that names it."""
        self._serve(child, self._callers[parent])
        return self._callers[parent].keyring.issue(child)

    def detach(self, caller: Caller) -> None:
        """End a caller's requests and, if the listener is its own, those of all who share it."""
        caller.placeholders.release()
        doorway = self._callers.pop(caller, None)
        if doorway is None:
            return
        doorway.keyring.withdraw(caller)
        caller.standing = replace(caller.standing, expires_at=0)  # its connections may outlive it
        for exchange in list(caller.exchanges):
            exchange.abort(Refusal(Code.CHAIN_EXPIRED, f"{caller.chain.path} has been ended"))
        if doorway.keeper is caller:
            for other in [each for each, its in self._callers.items() if its is doorway]:
                self.detach(other)
            doorway.close()
        elif doorway.keyring.default is caller:
            doorway.give_to(doorway.keeper)

    def dismiss(self, callers: Collection[Caller]) -> None:
        """Detach them, and close their idle connections too."""
        doorways = {self._callers[each] for each in callers if each in self._callers}
        for caller in callers:
            self.detach(caller)
        for doorway in doorways:
            doorway.hang_up_on(callers)

    def renew(self, chains: Mapping[Caller, Chain]) -> None:
        """Give some callers new chains under the same policy, or raise and change nothing."""
        self._switch(chains, chains.keys() & self._callers.keys(), self._policy)
        self._review(chains)

    def set_desk(self, desk: Desk) -> None:
        self._gate.desk = desk

    def reconfigure(
        self,
        policy: Policy,
        upstream: UpstreamConfig,
        limits: Limits,
        chains: Mapping[Caller, Chain],
    ) -> None:
        """Switch all at once, or raise and change nothing. Streams that are still allowed go on."""
        gate = self._gate
        # A new bundle brings the same object, and must not read files that a reload has refused.
        same = upstream is gate.dialler.config
        dialler = (
            gate.dialler if same else Dialler(upstream, limits, gate.broker.secrets, self._own)
        )
        self._switch(chains, self._callers, policy)
        self._policy, gate.dialler, gate.limits = policy, dialler, limits
        for doorway in () if same else self._doorways:
            doorway.engines.reset()
        self._review_all()

    async def serve_admin(self, sock: socket.socket) -> None:
        """Health, readiness and metrics. The gate never lets a sandbox dial this address."""
        self.keep_out(sock)
        self._admin.append(await admin.serve(sock, self.ready, self.metrics))

    def keep_out(self, sock: socket.socket) -> None:
        """Let no sandbox dial this listener of ours."""
        if sock.family in (socket.AF_INET, socket.AF_INET6) and _in_our_network(sock):
            self._own.add(Endpoint(*sock.getsockname()[:2]))

    def ready(self) -> bool:
        return bool(self._callers) and not self._gate.draining and self._gate.broker.healthy()

    def metrics(self) -> str:
        return self._gate.records.metrics.render(
            connections=sum(len(doorway.streams) for doorway in self._doorways),
            exchanges=len(self._exchanges),
        )

    async def drain(self, seconds: float) -> None:
        """Take no more requests, give those under way `seconds` to end, and cut the rest."""
        self._gate.draining = True
        for way_in in self._ways_in:
            way_in.stop_listening()
        try:
            await self._until_idle(seconds)
        finally:
            self._clock.cancel()
            for exchange in self._exchanges:
                exchange.abort(Refusal(Code.SHUTTING_DOWN, "the sidecar is shutting down"))
            for way_in in self._ways_in:
                way_in.close()
            for server in self._admin:
                server.close()
        await self._until_idle(FLUSH_SECONDS)

    @property
    def _doorways(self) -> set[Doorway]:
        return set(self._callers.values())

    @property
    def _ways_in(self) -> "list[Porch | Doorway]":
        return [*self._porches, *self._doorways]

    @property
    def _exchanges(self) -> list[Exchange]:
        return [exchange for caller in self._callers for exchange in caller.exchanges]

    def _serve(self, caller: Caller, doorway: Doorway) -> None:
        caller.standing = self._gate.stand(caller, caller.chain, self._policy)
        self._callers[caller] = doorway

    def _switch(
        self, chains: Mapping[Caller, Chain], served: Collection[Caller], policy: Policy
    ) -> None:
        stand = self._gate.stand
        standings = {each: stand(each, chains.get(each, each.chain), policy) for each in served}
        for caller, chain in chains.items():
            caller.chain = chain
        for caller, standing in standings.items():
            caller.standing = standing

    async def _until_idle(self, seconds: float) -> None:
        deadline = asyncio.get_running_loop().time() + seconds
        while asyncio.get_running_loop().time() < deadline and any(
            caller.exchanges
            or any(stream.owing or stream.get_write_buffer_size() for stream in doorway.streams)
            for caller, doorway in self._callers.items()
        ):
            await asyncio.sleep(0.02)

    async def _keep_time(self) -> None:
        """One timer for all time-outs and expiries, in place of one for each request."""
        while True:
            await asyncio.sleep(1)
            for doorway in self._doorways:
                doorway.engines.tick()
            for exchange in self._exchanges:
                exchange.tick()
            self._review_all()

    def _review_all(self) -> None:
        self._review(self._callers)

    def _review(self, callers: Collection[Caller]) -> None:
        served = [caller for caller in callers if caller in self._callers]
        for caller in served:
            self._review_leases(caller)
        loop = asyncio.get_running_loop()
        for exchange in [each for caller in served for each in caller.exchanges]:
            review = asyncio.Task(exchange.review(), loop=loop, eager_start=True)
            if not review.done():
                self._reviews.add(review)
                review.add_done_callback(self._reviews.discard)

    def _review_leases(self, caller: Caller) -> None:
        """What was leased for a chain goes back when it ends. An undo or a renewal revives it."""
        standing = caller.standing
        with contextlib.suppress(Refusal):  # the list of revocations can't be read just now
            expired = self._gate.clock() >= standing.expires_at
            if expired or self._gate.broker.revoked(standing.chain):
                caller.placeholders.release()
            else:
                caller.holder.ended = False


def _in_our_network(sock: socket.socket) -> bool:
    """A listener inside a sandbox shares only its number with a port out here."""
    try:
        with socket.socket() as ours:
            cookies = {
                each.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8) for each in (sock, ours)
            }
    except OSError:
        return True
    return len(cookies) == 1


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 is less than one sandbox may use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
