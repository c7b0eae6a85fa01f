"""One request's whole life. An engine reports what it reads, and is told what to write.

    engine ── request() ──▶ Exchange ── Upstream.begin(), .send() ──▶ engine
    engine ◀── Client.send() ── Exchange ◀── reply() ── engine

None of the calls that an engine makes can raise: an error ends the exchange with a refusal.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from policies.errors import Code, Refusal
from sidecar.entry import Entry
from sidecar.gate.ends import Client, Upstream, Upstreams
from sidecar.gate.messages import (
    End,
    ReplyHead,
    RequestHead,
    Worded,
    header_block,
    refusal_reply,
    tokens,
)
from sidecar.gate.meter import Meter
from sidecar.gate.phases import Gate, Leave
from sidecar.gate.records import as_refusal
from sidecar.gate.replies import ReplyFilter

MAX_EARLY = 64 * 1024  # of a body, read before there is an upstream to send it to
MAX_DISCARDED = 2 * 2**30  # of a refused push

_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS")


class Exchange:
    def __init__(
        self,
        gate: Gate,
        entry: Entry,
        head: RequestHead | None,
        client: Client,
        upstreams: Upstreams,
        login: bytes = b"",
    ) -> None:
        self.scrubbed = False  # for the record, from an engine that scrubs a tunnel itself
        self._login = login
        self._gate = gate
        self._entry = entry = entry.named_by(head.headers) if head and entry.keyring else entry
        self._head = head
        self._client = client
        self._upstreams = upstreams
        self._meter = Meter(entry.caller, self._regulate, self.abort)
        self._leave: Leave | None = None
        self._upstream: Upstream | None = None
        self._filter: ReplyFilter | None = None  # a tunnel has none
        self._task: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None  # the gate awaits more of the body
        self._ending: Refusal | None = None
        self._status: int | None = None  # set once the client has been sent a final head
        self._request_end: End = None
        self._early, self._address = b"", ""
        self._body_bytes = self._wanted = self._last_seen = self._quiet_seconds = 0
        self._begun = self._done = self._continued = self._retried = False
        self._client_blocked = self._upstream_blocked = self._regulated = False

    def open(self, data: bytes = b"", end: End = None) -> None:
        """Put the request to the gate, with any of its body that has come. It may end at once."""
        self._entry.caller.exchanges.add(self)
        if data:
            self.request(data, end)
        elif end is not None:
            self._request_end = end
        self._run(self._admit())

    @property
    def leave(self) -> Leave:
        """For an engine that logs in upstream itself, once it has been asked to connect."""
        assert self._leave
        return self._leave

    # From the client's end.

    def request(self, data: bytes, end: End) -> None:
        if self._done:
            return
        self._body_bytes += len(data)
        self._request_end = self._request_end if end is None else end
        if self._begun:
            self._forward(data, end)
        else:
            self._early += data
            self._wake()
            self._regulate()

    def client_blocked(self, blocked: bool) -> None:
        self._client_blocked = blocked
        self._regulate()

    def client_closed(self) -> None:
        if self._status == 101 or (self._head is None and self._begun):
            self._finish(None)  # that is how a conversation ends
        else:
            self._finish(Refusal(Code.CLIENT_CLOSED, "the client went away"))

    # From the upstream's end.

    def reply(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        if self._done:
            return
        if end is not None:
            self._let_go()
        size = len(data)
        try:
            if replies := self._filter:
                size += replies.head(head) if head else 0
                size += len(header_block(end)) if end else 0
                data, end = replies.body(data, end is not None), end and replies.trailers(end)
        except Exception as error:
            self._meter.charge(0, size, self.abort, error)
        else:
            self._meter.charge(0, size, self._deliver, head, data, end)

    def in_turn(self, received: int, action: Callable[[], None]) -> None:
        """Do `action` once `received` bytes of a tunnel, and all before them, are paid for."""
        if not self._done:
            self._meter.charge(0, received, action)

    def upstream_blocked(self, blocked: bool) -> None:
        self._upstream_blocked = blocked
        self._regulate()

    def upstream_lost(self, refusal: Refusal, stale: bool = False) -> None:
        """`stale`: a reused connection closed before a byte of the reply, as idle ones may."""
        self._let_go()
        if stale and not (self._done or self._retried) and self._repeatable():
            self._retried = True
            self._run(self._connect(None))
        else:
            self.abort(refusal)

    # From the sidecar.

    def abort(self, error: Exception) -> None:
        """End now. The client gets the refusal or, if its reply has begun, a broken one."""
        if self._done:
            return
        refusal = as_refusal(error)
        if leave := self._leave:
            refusal = Worded(refusal, leave.decision_id, leave.allowed.request.wording)
        replying = self._status is not None
        self._status = self._status or refusal.code.status
        self._finish(refusal)
        if replying:
            self._client.cut()
        else:
            self._client.send(*refusal_reply(refusal), ())

    async def review(self) -> None:
        """Abort if the request is no longer allowed. One that has not begun checks itself."""
        if self._begun and self._leave:
            try:
                await self._gate.review(self._entry.caller, self._leave, self._address)
            except Exception as error:
                self.abort(error)

    def tick(self) -> None:
        """Called each second."""
        seen = self._meter.sent + self._meter.received + self._body_bytes
        self._quiet_seconds = self._quiet_seconds + 1 if seen == self._last_seen else 0
        self._last_seen = seen
        held = self._leave is None and self._arrival is not None and not self._wanted
        if self._quiet_seconds > (limit := self._gate.limits.idle_timeout) and not held:
            self.abort(Refusal(Code.UPSTREAM_TIMEOUT, f"nothing was sent either way for {limit}s"))

    # Opening.

    def _run(self, step: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.Task(step, loop=asyncio.get_running_loop(), eager_start=True)

    async def _admit(self) -> None:
        try:
            leave = await self._gate.admit(self._entry, self._head, self, self._login)
        except Refusal as refusal:
            await self._hear_out(refusal)
            self.abort(refusal)
            self._entry.caller.exchanges.discard(self)
            return
        if not isinstance(leave, Leave):
            self._entry.caller.exchanges.discard(self)
            if not self._done:
                self._deliver(*leave, ())
            return
        self._leave = leave
        if self._done:
            self._settle(leave)
            return
        if self._head:
            scrubber = self._entry.caller.placeholders.scrubber
            self._filter = ReplyFilter(leave.allowed, scrubber, leave.draft)
        await self._connect(self._upstreams.reuse(leave.route, self._repeatable()))

    async def _hear_out(self, refusal: Refusal) -> None:
        """git takes an early 200 for the end of one request, and sends the rest as another."""
        if (
            isinstance(refusal, Worded)
            and refusal.wording
            and refusal.wording(refusal).status < 300
        ):
            while self._request_end is None and not self._done and self._body_bytes < MAX_DISCARDED:
                self._early = b""
                await self.prefix(MAX_EARLY)

    async def _connect(self, upstream: Upstream | None) -> None:
        assert self._leave
        leave = self._leave
        try:
            upstream = self._upstream = upstream or await self._upstreams.connect(leave.route)
            self._address = upstream.address
            await self._gate.review(self._entry.caller, leave, upstream.address)
            self._task, self._begun = None, True
            data, self._early = self._early, b""
            self._forward(data, self._request_end, leave.outgoing.size)
            if leave.allowed.request.expects_continue:
                self._continue()
            if data:
                self._regulate()
        except Exception as error:
            self._task = None
            self.abort(error)

    async def prefix(self, size: int) -> bytes:
        while len(self._early) < size and self._request_end is None and not self._done:
            self._continue()
            self._wanted = size
            self._arrival = asyncio.get_running_loop().create_future()
            self._regulate()
            await self._arrival
        return self._early

    async def abandoned(self) -> None:
        while not self._done:
            self._arrival = asyncio.get_running_loop().create_future()
            self._wanted = 0
            self._regulate()
            await self._arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _continue(self) -> None:
        """RFC 9110 section 10.1.1. Asking only now means that a refusal comes before the upload."""
        if self._head and not (self._continued or self._done) and self._request_end is None:
            self._continued = True
            expectations = (
                value for name, value in self._head.headers if name.lower() == b"expect"
            )
            if any(b"100-continue" in tokens(value) for value in expectations):
                self._client.send(ReplyHead(100, b"Continue", []), b"", None)

    def _repeatable(self) -> bool:
        outgoing = self._leave and self._leave.outgoing
        bodiless = outgoing and outgoing.length == 0 and not self._body_bytes
        return bool(outgoing and bodiless and outgoing.method in _SAFE_METHODS)

    # Relaying.

    def _forward(self, data: bytes, end: End, head_size: int | None = None) -> None:
        """`head_size` is given when the head goes too."""
        assert self._leave
        length = self._leave.allowed.request.length
        # Bytes past the declared length would reach the upstream as a request of their own.
        if (
            length is not None
            and self._body_bytes != length
            and (self._body_bytes > length or end is not None)
            and self._status != 101
        ):
            return self.abort(
                Refusal(Code.MALFORMED_REQUEST, "the body is not its declared length")
            )
        if (draft := self._leave.draft) and self._status != 101:
            try:
                for edit in draft.body_edits:
                    data = edit(data, end is not None)
            except Exception as error:
                return self.abort(error)
        size = len(data)
        if end:
            end = self._gate.trailers(self._entry.caller, self._leave, end)
            size += len(header_block(end))
        if head_size is None:
            return self._meter.charge(size, 0, self._send, data, end)
        return self._meter.charge(size + head_size, 0, self._begin, data, end)

    def _begin(self, data: bytes, end: End) -> None:
        if self._upstream and self._leave:
            self._upstream.begin(self, self._leave.outgoing, data, end)
            if self._client_blocked:
                self._regulate()

    def _send(self, data: bytes, end: End) -> None:
        if self._upstream:
            self._upstream.send(data, end)

    def _deliver(self, head: ReplyHead | None, data: bytes, end: End) -> None:
        if head and (head.status >= 200 or head.status == 101):
            self._status = head.status
        if end is not None:
            self._finish(None)
        if head or data or end is not None:
            self._client.send(head, data, end)

    def _regulate(self) -> None:
        """Back-pressure: stop reading from each end whose bytes have nowhere to go."""
        if self._done:
            return
        waiting, self._regulated = self._meter.waiting, True
        full = len(self._early) >= max(self._wanted, MAX_EARLY)
        self._client.pause(waiting or full or self._upstream_blocked)
        if self._upstream:
            self._upstream.pause(waiting or self._client_blocked)

    # Ending.

    def _let_go(self) -> None:
        if self._upstream and self._regulated:
            self._upstream.pause(False)
        self._upstream = None

    def _finish(self, refusal: Refusal | None) -> None:
        if self._done:
            return
        self._done, self._ending = True, refusal
        self._meter.stop()
        if self._arrival:
            self._wake()
        if upstream := self._upstream:
            self._upstream = None
            upstream.abort()
        # While the gate is still at work it must be left to finish its record; `_admit` follows up.
        if self._leave:
            if self._task:
                self._task.cancel()
            self._settle(self._leave)

    def _settle(self, leave: Leave) -> None:
        self._entry.caller.exchanges.discard(self)
        self._gate.records.settle(
            self._entry.caller,
            leave.allowed,
            leave.decision_id,
            self._ending,
            self._status,
            self._meter.sent,
            self._meter.received,
            self._filter.scrubbed if self._filter else self.scrubbed,
            self._address,
        )
