"""Clients that send exactly what they are told to, with one interface for HTTP/1.1 and HTTP/2."""

from collections import deque
from contextlib import suppress

import h2.config
import h2.connection
import h2.events

from tests.support.wire import Message, chunk, head


class Client:
    """`authority` is what a request names as its host, unless it is given a Host header."""

    def __init__(self, wire, scheme, authority):
        self.wire, self.scheme, self.authority = wire, scheme, authority

    def get(self, path="/", headers=()):
        return self.request("GET", path, headers)

    def request(self, method, path="/", headers=(), body=None):
        """A `body` of bytes has its length declared, and a list of pieces does not."""
        headers = _pairs(headers)
        if isinstance(body, bytes):
            headers, body = [*headers, ("Content-Length", len(body))], [body]
        self.start(method, path, headers, has_body=body is not None)
        if body is not None:
            with suppress(OSError, EOFError):  # a refusal need not wait for the rest
                for piece in body:
                    self.send(piece)
                self.finish()
        return self.read_body(self.read_head())

    def read_head(self):
        """The final head. Any before it are its `interim`."""
        interim = []
        while (reply := self.read_any_head()).status < 200 and reply.status != 101:
            interim.append(reply)
        reply.interim = interim
        self._pieces = self._body(reply)
        return reply

    def read_until(self, reply, mark):
        while mark not in reply.body:
            reply.body += next(self._pieces)

    def read_body(self, reply):
        """If the reply is cut off, it holds what came and is not `complete`."""
        body = bytearray(reply.body)
        with suppress(EOFError):
            for piece in self._pieces:
                body += piece
            reply.complete = True
        reply.body = bytes(body)
        return reply

    def close(self):
        self.wire.close()


class Http1Client(Client):
    absolute = False  # whether each target is a whole URL

    def head(self, method, path="/", headers=()):
        headers = _pairs(headers)
        if "host" not in _names(headers):
            headers.insert(0, ("Host", self.authority))
        origin = f"{self.scheme}://{self.authority}" if self.absolute else ""
        return head(f"{method} {origin}{path} HTTP/1.1", headers)

    def start(self, method, path="/", headers=(), has_body=False):
        headers = _pairs(headers)
        self._chunked = has_body and "content-length" not in _names(headers)
        self._method = method
        framing = [("Transfer-Encoding", "chunked")] if self._chunked else []
        self.wire.send(self.head(method, path, headers + framing))

    def send(self, data):
        self.wire.send(chunk(data) if self._chunked else data)

    def finish(self, trailers=()):
        if self._chunked:
            self.wire.send(head("0", trailers))

    def exchange(self, raw):
        """Send bytes as they are, and read one reply."""
        self._method = None
        with suppress(OSError):
            self.wire.send(raw)
        return self.read_body(self.read_head())

    def read_any_head(self):
        return self.wire.read_head()

    def _body(self, reply):
        if self._method != "HEAD" and reply.status not in (101, 204, 304):
            yield from self.wire.pieces(reply, until_close=True)


class Http2Client(Client):
    """It acts on `stream`, the latest unless set. A reset raises `EOFError`, like a close."""

    def __init__(self, wire, scheme, authority):
        super().__init__(wire, scheme, authority)
        config = h2.config.H2Configuration(
            header_encoding="latin-1",
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
        )
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self._events = {}
        self._flush()

    def start(self, method, path="/", headers=(), has_body=False):
        self.stream = self.h2.get_next_available_stream_id()
        self._events[self.stream] = deque()
        pseudo = {":method": method, ":scheme": self.scheme, ":authority": self.authority}
        pseudo |= {":path": path} | {k: v for k, v in _pairs(headers) if k.startswith(":")}
        fields = [*pseudo.items(), *(pair for pair in _pairs(headers) if pair[0] not in pseudo)]
        self.h2.send_headers(self.stream, _encoded(fields), end_stream=not has_body)
        self._flush()

    def send(self, data):
        data = memoryview(data)
        while data:
            self._check_open()
            window = self.h2.local_flow_control_window(self.stream)
            if room := min(window, self.h2.max_outbound_frame_size):
                self.h2.send_data(self.stream, bytes(data[:room]))
                data = data[room:]
                self._flush()
            else:
                self._receive()

    def finish(self, trailers=()):
        self._check_open()
        if trailers:
            self.h2.send_headers(self.stream, _encoded(_pairs(trailers)), end_stream=True)
        else:
            self.h2.end_stream(self.stream)
        self._flush()

    def read_any_head(self):
        (_, status), *fields = self._next(self.stream).headers
        return Message(head(f"HTTP/2 {status} ", fields))

    def _body(self, reply):
        stream = self.stream
        while not isinstance(event := self._next(stream), h2.events.StreamEnded):
            if isinstance(event, h2.events.TrailersReceived):
                reply.trailers = list(event.headers)
            else:
                self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
                self._flush()
                yield event.data

    def _check_open(self):
        if any(isinstance(event, _ENDINGS) for event in self._events[self.stream]):
            raise EOFError

    def _next(self, stream):
        while not self._events[stream]:
            self._receive()
        if isinstance(self._events[stream][0], _ENDINGS):
            raise EOFError
        return self._events[stream].popleft()

    def _receive(self):
        for event in self.h2.receive_data(self.wire.read_some()):
            if isinstance(event, h2.events.ConnectionTerminated):
                for stream, events in self._events.items():
                    if event.error_code or stream > event.last_stream_id:
                        events.append(event)
            elif getattr(event, "stream_id", 0) and not isinstance(event, h2.events.WindowUpdated):
                self._events[event.stream_id].append(event)
        self._flush()

    def _flush(self):
        with suppress(OSError):  # the next read will tell
            self.wire.send(self.h2.data_to_send())


_ENDINGS = (h2.events.StreamReset, h2.events.ConnectionTerminated)


def _pairs(headers):
    return list(headers.items() if isinstance(headers, dict) else headers)


def _names(headers):
    return {name.lower() for name, _ in headers}


def _encoded(fields):
    return [(name.lower().encode(), str(value).encode("latin-1")) for name, value in fields]
