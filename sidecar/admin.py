"""`/healthz`, `/readyz` and `/metrics`, for probes and Prometheus."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from http import HTTPStatus

from sidecar.handshakes import read_request_head
from sidecar.stream import Stream

MAX_CONNECTIONS = 64
REQUEST_SECONDS = 5


async def serve(
    sock: socket.socket, ready: Callable[[], bool], metrics: Callable[[], str]
) -> asyncio.Server:
    def page(path: bytes) -> tuple[HTTPStatus, str]:
        match path:
            case b"/healthz":
                return HTTPStatus.OK, "ok\n"
            case b"/readyz" if ready():
                return HTTPStatus.OK, "ready\n"
            case b"/readyz":
                return HTTPStatus.SERVICE_UNAVAILABLE, "not ready\n"
            case b"/metrics":
                return HTTPStatus.OK, metrics()
        return HTTPStatus.NOT_FOUND, "try /healthz, /readyz or /metrics\n"

    async def answer(stream: Stream) -> None:
        with contextlib.suppress(OSError):
            head = await asyncio.wait_for(read_request_head(stream), REQUEST_SECONDS)
            status, text = page(head.target.partition(b"?")[0])
            stream.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                f"Content-Length: {len(text)}\r\nConnection: close\r\n\r\n"
                f"{'' if head.method == b'HEAD' else text}".encode()
            )
        stream.close()

    tasks: set[asyncio.Task[None]] = set()

    def accept(stream: Stream) -> None:
        if len(tasks) >= MAX_CONNECTIONS:
            return stream.abort()
        tasks.add(task := asyncio.create_task(answer(stream)))
        return task.add_done_callback(tasks.discard)

    return await asyncio.get_running_loop().create_server(lambda: Stream(accept), sock=sock)
