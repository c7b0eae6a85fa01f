"""One canonical spelling of a host, shared by policy, DNS, TLS and the audit log."""

import ipaddress
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from policies.errors import Code, Refusal

MAX_HOST = 253  # RFC 1035 section 2.3.4
WEB_PORTS = (443, 80)

_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
_NUMBER = re.compile(r"0x[0-9a-f]*|[0-9]+")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,5}))?")


class Endpoint(NamedTuple):
    """A canonical host and a port. An IPv6 host has no brackets."""

    host: str
    port: int

    def authority(self, default_port: int | None = None) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == default_port else f"{host}:{self.port}"

    def __str__(self) -> str:
        return self.authority()


def canonical_host(text: str) -> str:
    """Lower case, no final dot, Unicode as A-labels, and an address in its usual form."""
    if not 0 < len(text) <= MAX_HOST + 1:
        raise _bad(text, f"it must have 1 to {MAX_HOST} characters")
    if text.startswith("[") and text.endswith("]"):
        return _ipv6(text[1:-1])
    if ":" in text:
        return _ipv6(text)
    name = (text.lower() if text.isascii() else _a_labels(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > MAX_HOST or not all(map(_LABEL.fullmatch, labels)):
        raise _bad(text, "a name is labels of letters, digits and hyphens, joined by dots")
    # Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, so policy must too.
    return _ipv4(text, labels) if _NUMBER.fullmatch(labels[-1]) else name


@lru_cache(maxsize=4096)
def parse_endpoint(authority: str, default_port: int | None = None) -> Endpoint:
    """Read `host[:port]`, as in a CONNECT target or a Host header."""
    host, port = _split(authority)
    port = port or default_port
    if port is None:
        raise _bad(authority, "it needs a port")
    return Endpoint(canonical_host(host), port)


def is_address(host: str) -> bool:
    """Whether a canonical host is an IP address. No canonical name ends in a number."""
    return ":" in host or host.rpartition(".")[2].isdigit()


@dataclass(frozen=True, slots=True)
class HostPattern:
    """`api.example.com`, `*.example.com` or `*`, with an optional port."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`, because patterns come from files and not from requests."""
        text = text.strip()
        if "/" in text:
            raise ValueError(_pasted_url(text))
        if text.startswith("."):
            raise ValueError(f"{text!r} starts with a dot; write *{text} for the names below it")
        try:
            host, port = _split(text)
            if host == "*":
                return cls(host, port)
            wildcard = "*." if host.startswith("*.") else ""
            if "*" in host.removeprefix(wildcard):
                raise ValueError(f"in {text!r}, * must be the whole first label: *.example.com")
            host = canonical_host(host.removeprefix(wildcard))
        except Refusal as refusal:
            raise ValueError(refusal.reason) from None
        if wildcard and is_address(host):
            raise ValueError(f"{text!r} puts a wildcard on an address")
        return cls(wildcard + host, port)

    def matches(self, host: str) -> bool:
        """Whether the name matches, whatever the port. `host` may itself be a pattern."""
        if self.host.startswith("*"):
            return host.endswith(self.host[1:])
        return host == self.host

    def __str__(self) -> str:
        return Endpoint(self.host, self.port or 0).authority(default_port=0)


def _split(authority: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(authority)
    if not match:
        raise _bad(authority, "write host or host:port, with an IPv6 address in brackets")
    if match[2] and not 0 < int(match[2]) < 65536:
        raise _bad(authority, "the port must be between 1 and 65535")
    return match[1], int(match[2]) if match[2] else None


def _a_labels(text: str) -> str:
    import idna

    try:
        return idna.encode(text, uts46=True).decode()
    except (idna.IDNAError, UnicodeError):
        raise _bad(text, "it is not a valid international name") from None


def _ipv4(text: str, labels: list[str]) -> str:
    """The forms of inet_aton(3): the last number fills all the bytes that are left."""
    try:
        *leading, last = [
            int(label, 16 if label[:2] == "0x" else 8 if label[0] == "0" else 10)
            for label in labels
            if "_" not in label
        ]
        if len(leading) != len(labels) - 1:
            raise ValueError(text)
        return str(ipaddress.IPv4Address(bytes(leading) + last.to_bytes(4 - len(leading))))
    except (ValueError, OverflowError):
        raise _bad(text, "it ends in a number but is not an IPv4 address") from None


def _ipv6(text: str) -> str:
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        raise _bad(text, "it is not an IPv6 address") from None
    if address.scope_id:
        raise _bad(text, "an address may not name an interface")
    return str(address.ipv4_mapped or address)


def _pasted_url(text: str) -> str:
    host, _, path = text.rpartition("://")[2].partition("/")
    host = host.rpartition("@")[2]  # a pasted URL may hold a password
    paths = f", and paths: [/{path.partition('?')[0]}]" if path else ""
    return f"a host is a name, not a URL; write host: {host}{paths}"


def _bad(text: str, why: str) -> Refusal:
    shown = text.rpartition("@")[2][:80]
    return Refusal(Code.BAD_HOST, f"{shown!r} is not a valid host: {why}")
