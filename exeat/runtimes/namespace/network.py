"""The sandbox's network: a loopback interface, and the sidecar's listeners on it.

No other interface exists, so nothing here is a guard. The route and the nftables rules only bring
clients that ignore the proxy variables to the sidecar, and make the rest fail at once.
"""

import os
import socket
import struct

from exeat.runtimes.namespace import DOOR, linux

LOOPBACK = "127.0.0.1"
# Below the ephemeral range, and clear of the ports that development servers like.
PROXY_PORT, TRANSPARENT_PORT, DNS_PORT = 15001, 15002, 53

_LO = 1  # its index in every namespace
_REQUEST, _ACK, _CREATE, _APPEND = 0x1, 0x4, 0x400, 0x800
_NLMSG_ERROR = 2
_RTM_NEWLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 16, 20, 24
_NETLINK_NETFILTER, _NFTABLES = 12, 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 3, 6
_NESTED = 0x8000
_TABLE = b"exeat\0"


def open_proxy() -> socket.socket:
    up = 1
    _route_request(_RTM_NEWLINK, 0, struct.pack("BxHiII", 0, 0, _LO, up, up))
    # With no address but 127.0.0.1, glibc's AI_ADDRCONFIG concludes that there is no IPv4.
    address = struct.pack("4BI", socket.AF_INET, 32, 0, 254, _LO)  # 254: the scope is this host
    _route_request(_RTM_NEWADDR, _CREATE, address + _field(2, socket.inet_aton("127.0.0.2")))
    return _listen(PROXY_PORT)


def open_door() -> socket.socket:
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(DOOR)
    door.listen(1024)
    return door


def open_capture() -> list[socket.socket]:
    """The transparent, DNS over UDP and DNS over TCP listeners. Raises without nftables."""
    _install_rules()
    # default dev lo src 127.0.0.1: without a route, a packet never reaches the rules.
    main_table, static, link_scope, unicast = 254, 4, 253, 1
    route = struct.pack("8BI", socket.AF_INET, 0, 0, 0, main_table, static, link_scope, unicast, 0)
    route += _field(4, struct.pack("I", _LO)) + _field(7, socket.inet_aton(LOOPBACK))
    _route_request(_RTM_NEWROUTE, _CREATE, route)
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.bind((LOOPBACK, DNS_PORT))
    return [_listen(TRANSPARENT_PORT), datagrams, _listen(DNS_PORT)]


def allow_low_ports() -> None:
    linux.write_setting("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def _listen(port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind((LOOPBACK, port))
    listener.listen(4096)
    return listener


def _install_rules() -> None:
    """In nft's words, on the output hook:

    chain capture (nat):    ip daddr != 127.0.0.0/8 meta l4proto tcp redirect to :15002
    chain refuse (filter):  ip daddr != 127.0.0.0/8 drop

    A packet dropped on output fails its sender's call with EPERM.
    """
    # The numbers are those of linux/netfilter/nf_tables.h. Each test goes through register 1.
    equal, unequal, network_header, l4proto, drop = 0, 1, 1, 16, 0
    not_loopback = [
        _expression("payload", {1: 1, 2: network_header, 3: 16, 4: 1}),  # daddr's first byte
        _expression("cmp", {1: 1, 2: unequal, 3: {1: bytes([127])}}),
    ]
    redirect_tcp = [
        _expression("meta", {1: 1, 2: l4proto}),
        _expression("cmp", {1: 1, 2: equal, 3: {1: bytes([socket.IPPROTO_TCP])}}),
        _expression("immediate", {1: 1, 2: {1: TRANSPARENT_PORT.to_bytes(2)}}),
        _expression("redir", {1: 1}),
    ]
    discard = [_expression("immediate", {1: 0, 2: {2: {1: drop}}})]
    changes = [
        _change(_NEW_TABLE, _fields({1: _TABLE})),
        *_chain(b"capture\0", b"nat\0", -100, [*not_loopback, *redirect_tcp]),
        *_chain(b"refuse\0", b"filter\0", 0, [*not_loopback, *discard]),
    ]
    batch = struct.pack(">BBH", 0, 0, _NFTABLES)
    messages = [_message(_BATCH_BEGIN, 0, batch), *changes, _message(_BATCH_END, 0, batch)]
    _request(_NETLINK_NETFILTER, b"".join(messages), answers=len(changes))


def _chain(name: bytes, kind: bytes, priority: int, rule: list[bytes]) -> list[bytes]:
    output_hook = 3
    chain = _fields({1: _TABLE, 3: name, 4: {1: output_hook, 2: priority}, 7: kind})
    expressions = _field(4 | _NESTED, b"".join(rule))
    return [
        _change(_NEW_CHAIN, chain),
        _change(_NEW_RULE, _fields({1: _TABLE, 2: name}) + expressions),
    ]


type _Fields = dict[int, int | bytes | _Fields]


def _expression(name: str, data: _Fields) -> bytes:
    return _fields({1: {1: name.encode() + b"\0", 2: data}})


def _change(kind: int, fields: bytes) -> bytes:
    header = struct.pack(">BBH", socket.AF_INET, 0, 0)
    return _message(_NFTABLES << 8 | kind, _ACK | _CREATE | _APPEND, header + fields)


def _fields(fields: _Fields) -> bytes:
    return b"".join(
        _field(kind | _NESTED, _fields(value))
        if isinstance(value, dict)
        else _field(kind, struct.pack(">i", value) if isinstance(value, int) else value)
        for kind, value in fields.items()
    )


def _field(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def _route_request(kind: int, flags: int, body: bytes) -> None:
    _request(socket.NETLINK_ROUTE, _message(kind, _ACK | flags, body), answers=1)


def _request(family: int, messages: bytes, answers: int) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as kernel:
        kernel.settimeout(5)
        kernel.send(messages)
        for _ in range(answers):
            kind, error = struct.unpack_from("4xH10xi", kernel.recv(65536))
            if kind == _NLMSG_ERROR and error:
                raise OSError(-error, os.strerror(-error))
