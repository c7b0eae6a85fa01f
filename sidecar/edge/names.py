"""The sandbox's DNS. Every name gets a stand-in address at once, and no query ever leaves.

A connection to a stand-in is captured, and is judged as one to the name that it stands for.
"""

import asyncio
from ipaddress import IPv4Network
from typing import Any

from policies.errors import Refusal
from policies.hosts import canonical_host, is_address
from sidecar.stream import Stream

STAND_INS = IPv4Network("198.18.0.0/15")  # RFC 2544: set aside for benchmarks, and never routed
MAX_NAMES = 65000  # past this, the name that was asked for longest ago gives up its address
MAX_QUERY = 512  # bytes read: one question needs 271, and thousands of them would take seconds
TTL = 60


class Names(asyncio.DatagramProtocol):
    """For one sandbox."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._transport: Any = None

    def behind(self, host: str) -> str:
        """The name that `host` stands in for, or else `host`."""
        return self._names.get(host, host)

    def stand_in(self, name: str) -> str:
        address = self._addresses.pop(name, None)
        if address is None and len(self._addresses) < MAX_NAMES:
            address = str(STAND_INS[len(self._addresses) + 1])
        elif address is None:
            address = self._addresses.pop(next(iter(self._addresses)))
        self._addresses[name], self._names[address] = address, name
        return address

    def answer(self, packet: bytes) -> bytes | None:
        from dns import exception, message, opcode, rcode, rdataclass, rdatatype, rrset

        try:
            query = message.from_wire(packet[:MAX_QUERY], question_only=True)
            reply = message.make_response(query, recursion_available=True)
        except (exception.DNSException, ValueError):
            return None
        if len(query.question) != 1 or query.opcode() != opcode.QUERY:
            reply.set_rcode(rcode.NOTIMP)
            return reply.to_wire()
        question = query.question[0]
        name = _host_name(question.name.to_text())
        if name is None:
            reply.set_rcode(rcode.NXDOMAIN)
        elif (question.rdclass, question.rdtype) == (rdataclass.IN, rdatatype.A):
            own = name == "localhost" or name.endswith(".localhost")  # RFC 6761 section 6.3
            address = "127.0.0.1" if own else self.stand_in(name)
            reply.answer.append(rrset.from_text(question.name, TTL, "IN", "A", address))
        return reply.to_wire()

    async def serve_tcp(self, stream: Stream) -> None:
        """RFC 1035 section 4.2.2: each message follows its length."""
        while reply := self.answer(await stream.read(int.from_bytes(await stream.read(2)))):
            if stream.get_write_buffer_size():
                return  # the client is not reading
            stream.write(len(reply).to_bytes(2) + reply)
            await asyncio.sleep(0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, addr: tuple[Any, ...]) -> None:
        if not self._transport.get_write_buffer_size() and (reply := self.answer(data)):
            self._transport.sendto(reply, addr)


def _host_name(text: str) -> str | None:
    try:
        name = canonical_host(text)
    except Refusal:
        return None
    return None if is_address(name) or name.endswith(".arpa") else name
