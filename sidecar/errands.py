"""The sidecar's own calls to token endpoints, which leave the way that agents' requests do.

The operator wrote these URLs, so no policy is asked. A redirect is never followed.
"""

import asyncio
import http.client
import io
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from policies.errors import Code, Refusal
from policies.hosts import parse_endpoint
from sidecar.dialler import Dialler
from sidecar.gate.ends import Route
from sidecar.gate.messages import header_block, well_formed
from tokenizer.secret import unavailable

SECONDS = 20
MAX_REPLY = 1024 * 1024


async def post(
    dialler: Dialler, url: str, headers: Mapping[str, str], body: bytes
) -> tuple[int, bytes]:
    parts = urlsplit(url)
    if parts.scheme != "https":
        raise unavailable("its token endpoint is not an https URL")
    endpoint = parse_endpoint(parts.netloc, 443)
    own = {"Host": endpoint.authority(443), "Content-Length": str(len(body)), "Connection": "close"}
    named = {"User-Agent": "exeat", **headers, **own}
    fields = [(name.encode(), value.encode()) for name, value in named.items()]
    target = ((parts.path or "/") + (f"?{parts.query}" if parts.query else "")).encode()
    if not well_formed([*fields, (b"target", target)]):
        raise unavailable("the call to its token endpoint holds a control character")

    addresses = dialler.known(endpoint) or await dialler.resolve(endpoint)
    stream, _ = await dialler.dial(Route(endpoint, True, list(addresses)), ["http/1.1"])
    reply = _Reply()
    try:
        stream.attach(reply)
        stream.write(b"POST %b HTTP/1.1\r\n%b\r\n\r\n%b" % (target, header_block(fields), body))
        await asyncio.wait_for(reply.ended.wait(), SECONDS)
        return reply.parsed()
    except TimeoutError:
        raise Refusal(Code.UPSTREAM_TIMEOUT, "its token endpoint did not answer in time") from None
    finally:
        stream.abort()


class _Reply(asyncio.Protocol):
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self._data = bytearray()

    def data_received(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > MAX_REPLY:
            self.ended.set()

    def eof_received(self) -> None:
        self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def makefile(self, mode: str) -> io.BytesIO:
        """All that `http.client` asks of a socket."""
        return io.BytesIO(self._data)

    def parsed(self) -> tuple[int, bytes]:
        if len(self._data) > MAX_REPLY:
            raise unavailable(f"its token endpoint sent over {MAX_REPLY} bytes")
        socket: Any = self
        try:
            response = http.client.HTTPResponse(socket)
            response.begin()
            return response.status, response.read()
        except (http.client.HTTPException, OSError):
            raise Refusal(Code.UPSTREAM_CLOSED, "its token endpoint's reply is broken") from None
