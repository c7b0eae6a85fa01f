"""Things that stay open, so that a test can see whether they outlive a change."""

import queue
from contextlib import suppress

from tests.conformance.harness import websocket as ws
from tests.support.upstream import chunked_head, reply
from tests.support.wire import PATIENCE, chunk


class Events:
    """Server-sent events. Afterwards the upstream answers others with a plain `ok`."""

    def __init__(self, gate, site, headers=(), path="/events"):
        self._outbox = queue.Queue()
        site.upstream.answer = self._stream
        self._client = gate.open(site)
        self._client.start("GET", path, headers)
        self._reply = self._client.read_head()
        site.upstream.answer = reply("ok")
        assert self._reply.status == 200

    def passes(self, data):
        """The upstream sends nothing more until this event has arrived."""
        self._outbox.put(event := f"data: {data}\n\n".encode())
        self._reply.body = b""
        try:
            self._client.read_until(self._reply, event)
        except EOFError:
            return False
        return True

    def finish(self):
        self._outbox.put(None)
        return self._client.read_body(self._reply).complete

    def is_cut(self):
        """Waits for the end, with the upstream silent and its reply unfinished."""
        cut = not self._client.read_body(self._reply).complete
        self._outbox.put(None)
        return cut

    def _stream(self, _, wire):
        wire.send(chunked_head({"Content-Type": "text/event-stream"}))
        with suppress(queue.Empty):
            while event := self._outbox.get(timeout=2 * PATIENCE):
                wire.send(chunk(event))
        return chunk(b"")


class Socket:
    def __init__(self, gate, site):
        site.upstream.answer = ws.echo
        client = gate.open(site)
        assert client.get("/socket", ws.OFFER).status == 101
        site.upstream.answer = reply("ok")
        self._wire = client.wire

    def passes(self, data):
        self._wire.send(ws.frame(data.encode(), masked=True))
        return ws.read_message(self._wire) == data.encode()

    def is_cut(self):
        return self._wire.read_to_end() == b""


class Tunnel(Socket):
    def __init__(self, gate, site):
        site.upstream.converse = echo
        self._wire = gate.dial(site.host, site.port)
        assert self.passes("opened")

    def passes(self, data):
        self._wire.send(data)
        return self._wire.read(len(data)) == data.encode()


def open_streams(gate, world):
    """One of each kind that this door has."""
    streams = [Events(gate, world.api, gate.bearer)]
    if not gate.door.http2:
        streams.append(Socket(gate, world.api))
    if gate.door.way != "absolute":
        streams.append(Tunnel(gate, world.tcp))
    return streams


def echo(wire):
    while True:
        wire.send(wire.read_some())
