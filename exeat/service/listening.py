"""The service's socket: TLS whose certificate can change, or plain HTTP on loopback."""

import asyncio
import ipaddress
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from exeat.config.service import Tls
from policies.errors import ExeatError

GREETING_SECONDS = 15  # for a handshake, and again for the first request's headers
IDLE_SECONDS = 120
MAX_HEADER = 32 * 1024  # a provider's token may list many groups

log = logging.getLogger(__name__)


class Certificate:
    """`context` hands each new connection to the last pair of files that could be loaded."""

    def __init__(self, tls: Tls) -> None:
        self._seen = _stamps(tls)
        self._current = _load(tls)
        self.context = _load(tls)
        self.context.sni_callback = self._choose

    def refresh(self, tls: Tls) -> None:
        if (stamps := _stamps(tls)) != self._seen:
            self._seen = stamps
            try:
                self._current = _load(tls)
            except ExeatError as error:
                log.warning("keeping the last good certificate: %s", error.reason)

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current


def bind(address: str, *, tls: bool) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = {"": "127.0.0.1", "localhost": "127.0.0.1"}.get(host, host.strip("[]"))
    try:
        parsed = ipaddress.ip_address(host)
        if not 0 <= int(port) < 2**16:
            raise ValueError
    except ValueError:
        reason = f"{address[:80]!r} is not an address to listen on"
        raise ExeatError(reason, "write it like 127.0.0.1:8443 or [::]:8443") from None
    if not (tls or parsed.is_loopback):
        hint = "set service.tls, or listen on 127.0.0.1"
        raise ExeatError(f"on {host}, tokens and secrets would cross the network in clear", hint)
    family = socket.AF_INET6 if parsed.version == 6 else socket.AF_INET
    both = parsed.version == 6 and parsed.is_unspecified
    try:
        return socket.create_server((host, int(port)), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise ExeatError(f"can't listen on {address}: {error.strerror}") from None


def url_of(listener: socket.socket, *, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"http{'s' * tls}://{f'[{host}]' if ':' in host else host}:{port}"


class Site:
    """An application on a socket. A handler is cancelled when its caller goes away."""

    def __init__(self, app: web.Application, drain: float) -> None:
        self._silent: dict[object, asyncio.TimerHandle] = {}
        self._drain, self._under_way, self._stopping = drain, 0, False
        app.middlewares.insert(0, self._greeted)
        self._runner = web.AppRunner(
            app,
            access_log=None,  # a query may hold a sign-in's code
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=MAX_HEADER,
            max_line_size=MAX_HEADER,
            shutdown_timeout=0.1,
        )

    async def start(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        await self._runner.setup()
        self._server = await asyncio.get_running_loop().create_server(
            self._accepted,
            sock=listener,
            backlog=1024,
            ssl=context,
            ssl_handshake_timeout=GREETING_SECONDS if context else None,
        )

    async def stop(self) -> None:
        self._server.close()
        self._stopping = True
        # aiohttp's own wait stops reading first, which would strand a body that is on its way.
        with suppress(TimeoutError):
            async with asyncio.timeout(self._drain):
                while self._under_way:
                    await asyncio.sleep(0.02)
        await self._runner.cleanup()
        for timer in self._silent.values():
            timer.cancel()

    def _accepted(self) -> web.RequestHandler:
        assert self._runner.server
        handler = self._runner.server()

        def give_up() -> None:
            del self._silent[handler]
            handler.force_close()

        loop = asyncio.get_running_loop()
        self._silent[handler] = loop.call_later(2 * GREETING_SECONDS, give_up)
        return handler

    @web.middleware
    async def _greeted(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if timer := self._silent.pop(request.protocol, None):
            timer.cancel()
        self._under_way += 1
        try:
            reply = await handler(request)
        finally:
            self._under_way -= 1
        if self._stopping:
            reply.force_close()
        return reply


def _load(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        reason = f"can't serve TLS with {tls.cert_file} and {tls.key_file}: {error.strerror}"
        raise ExeatError(reason, "give a PEM certificate and its unencrypted key") from None
    return context


def _stamps(tls: Tls) -> list[tuple[Path, int, int]]:
    try:
        found = [(path, path.stat()) for path in (tls.cert_file, tls.key_file)]
    except OSError:
        return []
    return [(path, status.st_ino, status.st_ctime_ns) for path, status in found]
