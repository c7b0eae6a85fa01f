"""Runs mitmproxy's sans-IO layers. They are internal to it, so its minor version is pinned."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Concatenate, Protocol, cast

from mitmproxy import connection, http
from mitmproxy.options import Options
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.context import Context
from mitmproxy.proxy.layer import Layer
from mitmproxy.proxy.layers.http._base import HttpEvent, ReceiveHttp

from policies.errors import Refusal
from sidecar.engines.mitm.checks import Unfit
from sidecar.gate.records import as_refusal

type Fields = Sequence[tuple[bytes, bytes]]

_OPTIONS = SimpleNamespace(
    validate_inbound_headers=False,  # `checks` does, and refuses one stream in place of them all
    normalize_outbound_headers=False,
    http2_ping_keepalive=0,
)


def new_context() -> Context:
    """A layer never touches a socket, so it needs no true address."""
    client = connection.Client(peername=("", 0), sockname=("", 0))
    return Context(client, cast(Options, _OPTIONS))


def drive(layer: Layer, event: events.Event, out: list[bytes]) -> list[HttpEvent]:
    """Returns what `layer` read, and adds what it would write to `out`.

    Its log lines and error messages are dropped: they quote bytes, which may hold a secret.
    """
    read = []
    for command in layer.handle_event(event):
        if isinstance(command, commands.SendData):
            out.append(command.data)
        elif isinstance(command, ReceiveHttp):
            read.append(command.event)
        elif isinstance(command, commands.CloseConnection):
            raise Unfit("can't be parsed")
    return read


def new_request(
    version: bytes, method: bytes, scheme: bytes, authority: bytes, path: bytes, fields: Fields
) -> http.Request:
    headers = http.Headers(fields)
    return http.Request(
        "", 0, method, scheme, authority, path, version, headers, None, None, 0, None
    )


def new_response(version: bytes, status: int, reason: bytes, fields: Fields) -> http.Response:
    return http.Response(version, status, reason, http.Headers(fields), None, None, 0, None)


class _Fallible(Protocol):
    def fail(self, refusal: Refusal) -> None: ...


def guarded[T: _Fallible, **P](
    method: Callable[Concatenate[T, P], None],
) -> Callable[Concatenate[T, P], None]:
    """Any error refuses. One that reached the event loop would be logged with its text."""

    @functools.wraps(method)
    def call(self: T, /, *arguments: P.args, **options: P.kwargs) -> None:
        try:
            method(self, *arguments, **options)
        except Exception as error:
            self.fail(as_refusal(error))

    return call
