"""A scriptable server on loopback that keeps the exact bytes it received.

with Upstream(ca.server_context("api.test")) as api:  # or Upstream() for plain HTTP
    api.answer = reply(b"hello")  # bytes, or a function of (request, wire)
    ...
    assert api.requests[0]["Authorization"] == "Bearer ..."
"""

import socket
import ssl
import threading
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from tests.support.http2 import speak_http2
from tests.support.wire import Wire, chunk, head


def reply(body=b"", status=200, headers=None):
    body = body.encode() if isinstance(body, str) else body
    fields = {"Content-Length": len(body), **(headers or {})}
    return head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", fields) + body


def chunked_head(headers=None):
    return head("HTTP/1.1 200 OK", {"Transfer-Encoding": "chunked", **(headers or {})})


def chunked_reply(pieces, headers=None, trailers=None):
    return chunked_head(headers) + b"".join(map(chunk, pieces)) + head("0", trailers or {})


class Upstream:
    """Each connection has a thread. A script's exception is raised again by `reset` or `close`.

    `answer` is the bytes of a reply, or a function of the request and the `Wire` that returns
    such bytes or sends its own. To speak something other than HTTP, set `converse` to a function
    of the `Wire`.
    """

    def __init__(self, tls=None, address="127.0.0.1", port=0):
        self.tls = tls
        self.address = address
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, port), family=family, backlog=512)
        self.port = self._listener.getsockname()[1]
        self._open = set()
        self._errors = []
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def received(self):
        """Every byte from every connection, inside TLS."""
        return b"".join(wire.received for wire in list(self.connections))

    @property
    def open_connections(self):
        return len(self._open)

    def hang_up(self):
        for sock in list(self._open):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def reset(self):
        """Hang up on everyone, and forget the script and all that came."""
        self.hang_up()
        self.answer = reply(b"ok")
        self.converse = self.speak_http
        self.connections = []  # each `Wire`, even if its handshake failed
        self.requests = []  # each `Message`, from the moment that its head came
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def speak_http(self, wire):
        requests = self.requests
        while True:
            request = wire.read_head()
            if request.method == "PRI":
                return speak_http2(wire, request.head, requests, partial(self._answer, wire))
            requests.append(request)
            if request["Expect"]:
                wire.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            if not wire.read_body(request).complete:
                return None
            if answer := self._answer(wire, request):
                wire.send(answer)

    def _answer(self, wire, request):
        return self.answer(request, wire) if callable(self.answer) else self.answer

    def _accept(self):
        with suppress(OSError):
            while True:
                sock = self._listener.accept()[0]
                self.connections.append(wire := Wire(sock))
                self._open.add(handle := sock.dup())  # TLS takes the original over
                threading.Thread(target=self._serve, args=(wire, handle), daemon=True).start()

    def _serve(self, wire, handle):
        errors = self._errors
        try:
            wire.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                wire.sock = self.tls.wrap_socket(wire.sock, server_side=True)
            self.converse(wire)
        except (OSError, EOFError):
            pass
        except Exception as error:
            errors.append(error)
        finally:
            hang_up(wire)
            self._open.discard(handle)
            handle.close()


def hang_up(wire):
    """End a connection in good order, with TLS's close_notify. A script may call it."""
    with suppress(OSError, ValueError):
        if isinstance(wire.sock, ssl.SSLSocket):
            wire.sock.setblocking(False)
            wire.sock.unwrap()
    with suppress(OSError):
        wire.finish_sending()
    wire.close()
