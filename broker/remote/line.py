"""A sidecar's connections to the broker: kept open, and used from threads of their own."""

import asyncio
import http.client
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from broker.remote.seats import Seats
from policies.errors import Code, ExeatError, Refusal

TIMEOUT = 8.0  # for each silence
CONNECT_TIMEOUT = 3.0
PATIENCE = 1.5  # seconds in which to find another replica
MAX_IDLE, IDLE_SECONDS = 4, 45  # connections kept; load balancers drop one after a minute
MAX_REPLY = 128 * 2**20
MAX_LINE = 32 * 2**20

type _Connection = http.client.HTTPConnection


class Unreachable(Refusal):
    def __init__(self, cause: str) -> None:
        reason = f"the broker can't be reached: {cause}"
        super().__init__(Code.BROKER_UNREACHABLE, reason, "try again shortly", retry_after=1)
        self.cause = cause


class Denied(Refusal):
    """The broker answered, and the fault is the sidecar's: `status` is a 4xx."""

    def __init__(self, status: int, reason: str, hint: str) -> None:
        super().__init__(Code.CHAIN_INVALID, reason, hint)
        self.status = status


class Line:
    """Raises `Refusal`. A call may be made twice, so only what can be repeated goes this way."""

    def __init__(self, url: str, token: Callable[[], str], ca_file: Path | None = None) -> None:
        self.url = url.rstrip("/")
        self.seats = Seats()
        self._parts = urlsplit(self.url)
        self._token = token
        self._tls = _trusting(ca_file) if self._parts.scheme == "https" else None
        self._idle: dict[tuple[int, str], list[tuple[float, _Connection]]] = {}
        self._lock = threading.Lock()

    def call[T](
        self,
        method: str,
        path: str,
        reply: type[T],
        body: BaseModel | dict[str, Any] | None = None,
        *,
        timeout: float = TIMEOUT,
        lane: str = "",
    ) -> T:
        """Calls in one `lane` share connections, and so tend to reach one replica."""
        content = body.model_dump_json().encode() if isinstance(body, BaseModel) else None
        content = orjson.dumps(body) if isinstance(body, dict) else content
        give_up, pause = 0.0, 0.0
        while True:
            try:
                data = self._exchange(method, path, content, timeout, lane)
                break
            except Unreachable:
                self.hang_up()  # the rest may lead to the same dead replica
                give_up = give_up or time.monotonic() + PATIENCE
                if time.monotonic() + pause >= give_up:
                    raise
                time.sleep(pause)
                pause = 2 * pause or 0.05
        try:
            return data if reply is bytes else _adapter(reply).validate_json(data or b"null")  # type: ignore[return-value, arg-type]
        except ValidationError:
            raise Unreachable("its answer is not one that this exeat reads") from None

    async def ask[T](
        self,
        method: str,
        path: str,
        reply: type[T],
        body: BaseModel | dict[str, Any] | None = None,
        **options: Any,
    ) -> T:
        """`call`, for the event loop."""
        return await on_a_thread(lambda: self.call(method, path, reply, body, **options))

    def lines(
        self, path: str, silence: float, opened: Callable[[socket.socket], None]
    ) -> Iterator[bytes]:
        """An endless reply. `opened` is given its socket, so that another thread can end it."""
        try:
            connection = self._connect()
            try:
                opened(connection.sock)
                answer = self._send(connection, "GET", path, None, silence)
                if answer.status != 200:
                    raise _error(answer.status, answer.read(2**16))
                while (line := answer.readline(MAX_LINE)).endswith(b"\n"):
                    yield line
            finally:
                connection.close()
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(_cause(error)) from None

    def hang_up(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, {}
        for _, connection in (each for lane in idle.values() for each in lane):
            connection.close()

    def _exchange(
        self, method: str, path: str, content: bytes | None, timeout: float, lane: str
    ) -> bytes:
        key, connection = (os.getpid(), lane), None  # a forked worker must not share its parent's
        try:
            connection = self._take(key) or self._connect()
            answer = self._send(connection, method, path, content, timeout)
            data = answer.read(MAX_REPLY)
            if answer.length or answer.read(1):
                raise http.client.IncompleteRead(b"")
            with self._lock:
                # A replica that is cut off from its stores still answers, and would be asked again.
                sound = connection.sock and answer.status < 500
                if sound and len(idle := self._idle.setdefault(key, [])) < MAX_IDLE:
                    idle.append((time.monotonic(), connection))
                    connection = None
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(_cause(error)) from None
        finally:
            if connection:
                connection.close()
        if not 200 <= answer.status < 300:
            raise _error(answer.status, data)
        return data

    def _take(self, key: tuple[int, str]) -> _Connection | None:
        with self._lock:
            idle = self._idle.get(key, [])
            while idle and idle[0][0] < time.monotonic() - IDLE_SECONDS:
                idle.pop(0)[1].close()
            return idle.pop()[1] if idle else None

    def _connect(self) -> _Connection:
        place = self._parts.netloc
        connection = (
            http.client.HTTPSConnection(place, timeout=CONNECT_TIMEOUT, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(place, timeout=CONNECT_TIMEOUT)
        )
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        return connection

    def _send(
        self, connection: _Connection, method: str, path: str, content: bytes | None, timeout: float
    ) -> http.client.HTTPResponse:
        try:
            token = self._token()
        except ExeatError as error:
            raise Unreachable(error.reason) from None
        headers = {"Authorization": f"Bearer {token}", "User-Agent": "exeat"}
        headers |= {"Content-Type": "application/json"} if content else {}
        connection.sock.settimeout(timeout)
        connection.request(method, self._parts.path + path, content, headers)
        return connection.getresponse()


def on_a_thread[T](work: Callable[[], T]) -> asyncio.Future[T]:
    """A daemon, so that a broker that hangs does not hold up the sidecar's exit."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="exeat-broker", daemon=True).start()
    return asyncio.wrap_future(future)


@cache
def _adapter(kind: type[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _trusting(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ExeatError(f"can't read certificates from {ca_file}: {error.strerror}") from None


def _error(status: int, data: bytes) -> Refusal:
    with suppress(ValueError, TypeError, KeyError):
        body = orjson.loads(data)
        code, reason, hint = str(body["code"]), str(body["reason"]), str(body.get("hint", ""))
        if code in Code:
            wait = body.get("retry_after")
            return Refusal(Code(code), reason, hint, retry_after=wait and int(wait))
        return Denied(status, reason, hint) if 400 <= status < 500 else Unreachable(reason)
    return Unreachable(f"the answer was {status}, and not from exeat")


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return getattr(error, "strerror", None) or str(error) or "it hung up"
