"""A host is refused, or has one form that policy, DNS and TLS all read alike."""

import re
import socket
from contextlib import suppress

from policies.errors import Code, Refusal
from policies.hosts import HostPattern, canonical_host, is_address, parse_endpoint

SEEDS = [
    *(b"API.Example.test.:8443", b"0x7f.1", b"0177.0.0.1:80", b"2130706433", b"*.a.test:1"),
    *(b"[::ffff:10.0.0.1]:443", b"[fe80::1%eth0]", b"me:pw@a.test", b"https://a.test/x"),
    *("Bücher\u3002test".encode(), b"xn--bcher-kva.test"),
]


def check(data):
    text = data.decode(errors="surrogateescape")
    with suppress(ValueError):
        pattern = HostPattern.parse(text)
        assert HostPattern.parse(str(pattern)) == pattern
    try:
        endpoint = parse_endpoint(text, 443)
    except Refusal as refusal:
        assert refusal.code is Code.BAD_HOST
        assert refusal.reason.isprintable()
        return
    host = endpoint.host
    assert re.fullmatch(r"[a-z0-9_.:-]{1,253}", host)
    assert 0 < endpoint.port < 65536
    assert canonical_host(host) == host
    assert parse_endpoint(str(endpoint)) == endpoint
    assert HostPattern.parse(text).matches(host)
    assert _as_address(host) == (host if is_address(host) else None)


def _as_address(host):
    """What the C library takes it for, with no look-up."""
    if ":" in host:
        return host if socket.inet_pton(socket.AF_INET6, host) else None
    with suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))
