"""A pod's way to the gateway: a plain proxy on loopback that adds TLS and the credential.

It decides nothing and needs no privilege. The workload sees neither the pod's token nor the
credential, and its clients need not know how to speak TLS to a proxy.
"""

import asyncio
import json
import ssl
from asyncio import StreamReader, StreamWriter
from contextlib import suppress
from http import HTTPStatus

from exeat.config.gateway import endpoint_of
from exeat.environment import write_trust_files
from exeat.kubernetes import layout
from exeat.kubernetes.layout import Json
from exeat.kubernetes.passes import Passes
from exeat.kubernetes.surroundings import Claim, Surroundings, listen, until_stopped
from exeat.terminal import note
from policies.errors import Code
from sidecar import admin

MAX_HEAD = 2**20  # the most that limits.header_bytes can be; the gateway applies that
MAX_CONNECTIONS = 1024
HEAD_SECONDS = 900
CONNECT_SECONDS = 15
PIECE = 256 * 1024


class Relay:
    def __init__(self, url: str, address: str, tls: ssl.SSLContext, passes: Passes) -> None:
        self.connections = 0
        self._gateway = endpoint_of(url)
        self._address = address
        self._tls = tls
        self._passes = passes
        self._said = ""

    async def accept(self, reader: StreamReader, writer: StreamWriter) -> None:
        self.connections += 1
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                if self.connections <= MAX_CONNECTIONS:
                    await self._carry(reader, writer)
        finally:
            self.connections -= 1
            writer.close()

    async def _carry(self, reader: StreamReader, writer: StreamWriter) -> None:
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), HEAD_SECONDS)
        if self._passes.password is None:
            return writer.write(_refusal(Code.NOT_BOUND, "this pod has no agent yet"))
        host, port = self._gateway
        opening = asyncio.open_connection(self._address, port, ssl=self._tls, server_hostname=host)
        try:
            replies, gateway = await asyncio.wait_for(opening, CONNECT_SECONDS)
        except OSError as error:
            reason = f"can't reach the gateway: {str(error) or 'it did not answer'}"
            if self._said != reason:  # a client hides the body of a refused CONNECT
                note(reason)
            self._said = reason
            return writer.write(_refusal(Code.UPSTREAM_UNREACHABLE, reason))
        gateway.write(with_credential(head, self._passes.password))
        sending = asyncio.create_task(_send(reader, gateway))
        try:
            await _copy(replies, writer)
        finally:
            sending.cancel()
            gateway.close()
        return None


def with_credential(head: bytes, password: str) -> bytes:
    """Only a connection's first request gets it, so a plain request must be the last too."""
    first, *fields = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    names = [field.partition(b":")[0].lower() for field in fields]
    dropped, added = {b"proxy-authorization"}, [b"Proxy-Authorization: Bearer " + password.encode()]
    if not first.startswith(b"CONNECT ") and b"upgrade" not in names:
        dropped.add(b"proxy-connection")
        added.append(b"Connection: close")
    kept = (field for field, name in zip(fields, names, strict=True) if name not in dropped)
    return b"\r\n".join((first, *added, *kept, b"", b""))


async def serve(gateway: str, exchange: str, address: str, isolation: str) -> None:
    pod = Surroundings.read()
    tls = ssl.create_default_context(cafile=pod.ca_file)
    passes = Passes(exchange, address, tls)
    relay, proxy = Relay(gateway, address, tls, passes), listen(layout.PROXY_PORT)

    def order(claim: Claim) -> Json:
        return claim._asdict() | {"isolation": isolation, "placeholders": pod.placeholders}

    async def work() -> None:
        ca_pem = await passes.authority()
        tls.load_verify_locations(cadata=ca_pem.decode())  # a gateway's default is a leaf of it
        write_trust_files(layout.TRUST_FOLDER, ca_pem, None)
        if claim := pod.claim():
            await passes.fetch(order(claim))
        async with (
            await asyncio.start_server(relay.accept, sock=proxy, limit=MAX_HEAD),
            # Last, since the kubelet starts the workload as soon as this port answers.
            await admin.serve(listen(layout.ADMIN_PORT, "0.0.0.0"), lambda: True, metrics),
        ):
            note(f"relaying to {gateway}")
            await passes.keep_fresh(order(await pod.claimed()))

    def metrics() -> str:
        return (
            f"# TYPE exeat_relay_connections gauge\nexeat_relay_connections {relay.connections}\n"
        )

    try:
        await until_stopped(work())
    finally:
        await passes.give_back()


async def _copy(reader: StreamReader, writer: StreamWriter) -> None:
    while piece := await reader.read(PIECE):
        writer.write(piece)
        await writer.drain()


async def _send(reader: StreamReader, gateway: StreamWriter) -> None:
    """asyncio's TLS has no half-close, so the client's end is the connection's."""
    with suppress(OSError):
        await _copy(reader, gateway)
    gateway.close()


def _refusal(code: Code, reason: str) -> bytes:
    body = json.dumps({"code": code, "reason": reason, "hint": "try again in a moment"})
    return (
        f"HTTP/1.1 {code.status} {HTTPStatus(code.status).phrase}\r\nExeat-Denied: {code}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        f"Connection: close\r\n\r\n{body}"
    ).encode()
