"""Calls to a manager. They raise what the manager raised, or `Unavailable`."""

import json
import os
from collections.abc import Mapping
from functools import partial
from types import TracebackType
from typing import IO, Any, Self
from urllib.parse import quote, urlencode

from exeat.sandboxes.client.connection import CHUNK, Exchange, kept_connection
from exeat.sandboxes.client.errors import OverLimit
from exeat.sandboxes.client.local import Local
from exeat.sandboxes.client.pace import Pace
from exeat.sandboxes.client.remote import Remote
from exeat.service.errors import Unavailable, from_wire
from policies.errors import ExeatError

MAX_JSON = 256 * 2**20

type StrPath = str | os.PathLike[str]


def target_of(config: StrPath | None, remote: Remote | None) -> Local | Remote:
    if config is not None and remote is not None:
        raise ExeatError("a sandbox is either here or elsewhere", "give config or remote, not both")
    if config is None and (url := os.environ.get("EXEAT_MANAGER")):
        return remote or Remote(url)
    return remote or Local.of(config)


def path_of(sandbox: str, *more: str) -> str:
    parts = (quote(part, safe="", errors="replace") for part in (sandbox, *more))
    return f"/v1/sandboxes/{'/'.join(parts)}"


class Reply:
    """A good one, whose body is yet to be read. Closing it early closes the connection."""

    def __init__(self, exchange: Exchange, target: Local | Remote) -> None:
        self.headers = exchange.headers
        self.close = exchange.close
        self._exchange, self._target = exchange, target

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close()

    async def piece(self) -> bytes:
        try:
            return await self._exchange.piece()
        except OSError as error:
            self.close()
            raise _lost(self._target, error) from None

    async def json(self, limit: int) -> Any:
        """None, if the body is not JSON."""
        body = bytearray()
        while piece := await self.piece():
            body += piece
            if len(body) > limit:
                raise OverLimit(f"{self._target} sent more than {limit:,} bytes")
        try:
            return json.loads(body) if body else None
        except (ValueError, RecursionError):
            return None


class Line:
    def __init__(self, target: Local | Remote, pace: Pace, max_json: int = MAX_JSON) -> None:
        self.target, self.pace, self._max_json = target, pace, max_json

    async def call(self, method: str, path: str, body: Any = None, /, **query: object) -> Any:
        with await self.open(method, path, body, **query) as reply:
            return await reply.json(self._max_json)

    async def open(
        self,
        method: str,
        path: str,
        body: Mapping[str, object] | bytes | IO[bytes] | None = None,
        /,
        **query: object,
    ) -> Reply:
        """A file is sent whole, from its start."""
        target, pace = self.target, self.pace
        path += f"?{urlencode(query, errors='replace')}" if query else ""
        head = f"{method} {path} HTTP/1.1\r\n{await target.headers(pace)}"
        try:
            if (connection := kept_connection(target.address)) is None:
                connection = await pace.do(target.dial)
                connection.setblocking(False)
        except OSError as error:
            is_untrusted = "CERTIFICATE_VERIFY" in str(error)
            hint = "give its CA in EXEAT_MANAGER_CA, or as ca_file" if is_untrusted else ""
            raise Unavailable(f"can't reach {target}: {error.strerror or error}", hint) from None
        reply = Reply(exchange := Exchange(target.address, connection, pace), target)
        try:
            await self._ask(exchange, head, body)
            if exchange.status >= 300:
                raise from_wire(exchange.status, await reply.json(1 << 16))
        except BaseException:
            reply.close()
            raise
        return reply

    async def _ask(
        self, exchange: Exchange, head: str, body: Mapping[str, object] | bytes | IO[bytes] | None
    ) -> None:
        if isinstance(body, Mapping):
            head += "Content-Type: application/json\r\n"
            given = {name: value for name, value in body.items() if value is not None}
            body = json.dumps(given).encode()
        file, data = (None, body or b"") if isinstance(body, bytes | None) else (body, b"")
        size = os.fstat(file.fileno()).st_size if file else len(data)
        try:
            try:
                await exchange.send(f"{head}Content-Length: {size}\r\n\r\n".encode() + data)
                if file:
                    await self._send_file(exchange, file, size)
            except ConnectionError:  # it may have said why before it hung up
                exchange.may_keep = False
            await exchange.head()
        except OSError as error:
            raise _lost(self.target, error) from None

    async def _send_file(self, exchange: Exchange, file: IO[bytes], size: int) -> None:
        for start in range(0, size, 4 * CHUNK):
            wanted = min(4 * CHUNK, size - start)
            chunk = await self.pace.do(partial(os.pread, file.fileno(), wanted, start))
            if len(chunk) < wanted:
                raise ExeatError("the file shrank while it was being copied", "try again")
            await exchange.send(chunk)


def _lost(target: Local | Remote, error: OSError) -> Unavailable:
    hint = f"see {target.log}" if isinstance(target, Local) else ""
    return Unavailable(f"lost {target}: {error.strerror or error}", hint)
