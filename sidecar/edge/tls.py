"""TLS toward the sandbox. OpenSSL reads the ClientHello, however it is split, in both uses here."""

import contextlib
import ssl
from functools import lru_cache

from policies.errors import Refusal
from policies.hosts import canonical_host
from sidecar.authority import LEAF_LIFE, LEAF_RENEWAL, Authority
from sidecar.stream import Stream

HANDSHAKE = 0x16  # the first byte of a TLS connection
MAX_HELLO = 64 * 1024
MAX_LEAVES = 512


class _Connection(ssl.SSLObject):
    """What the SNI callback needs to know, and what it learns."""

    server_name: str | None = None
    heard = False


class Terminator:
    def __init__(self, authority: Authority) -> None:
        self._authority = authority
        self._context = lru_cache(MAX_LEAVES)(self._new_context)

    async def terminate(self, stream: Stream, host: str, http2: bool) -> tuple[str | None, bool]:
        """Shake hands as `host`. Returns the name that was asked for, and whether h2 was."""
        period = int(self._authority.clock() // (LEAF_LIFE - LEAF_RENEWAL))
        tls = await stream.start_tls(self._context(host, http2, period), server_side=True)
        assert isinstance(tls, _Connection)
        return tls.server_name, tls.selected_alpn_protocol() == "h2"

    def _new_context(self, host: str, http2: bool, period: int) -> ssl.SSLContext:
        """A leaf serves for one `period`, and so is replaced well before it expires."""

        def on_name(tls: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
            assert isinstance(tls, _Connection)
            tls.server_name = _canonical(name)
            if tls.server_name not in (None, host):
                # The request will be refused. A fitting certificate lets the client read why.
                with contextlib.suppress(Refusal):
                    tls.context = self._context(canonical_host(name or ""), http2, period)

        context = self._authority.server_context(host)
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1", "h2"])
        context.sslobject_class = _Connection
        context.sni_callback = on_name
        return context


async def peek_server_name(stream: Stream) -> str | None:
    """The name in the ClientHello, which stays unread. Raises `OSError` at anything else."""
    incoming = ssl.MemoryBIO()
    tls = _listener().wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    assert isinstance(tls, _Connection)
    seen = 0
    while seen <= MAX_HELLO:
        seen += incoming.write(stream.unread[seen:])
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            await stream.fill()
        except ssl.SSLError:
            if not tls.heard:
                raise
            return tls.server_name
    raise ConnectionAbortedError(f"the ClientHello is longer than {MAX_HELLO} bytes")


@lru_cache(1)
def _listener() -> ssl.SSLContext:
    def on_name(tls: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> int:
        assert isinstance(tls, _Connection)
        tls.server_name, tls.heard = _canonical(name), True
        return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE  # which goes nowhere

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class = _Connection
    context.sni_callback = on_name
    return context


def _canonical(name: str | None) -> str | None:
    try:
        return None if name is None else canonical_host(name)
    except Refusal:
        return ascii(name)[:80]  # in quotes, so it equals no host
