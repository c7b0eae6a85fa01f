"""The sockets through which a sandbox reaches its sidecar."""

from dataclasses import dataclass
from socket import socket


@dataclass(frozen=True, slots=True)
class Listeners:
    """Bound inside the sandbox's network namespace, and served from outside it."""

    proxy: socket  # HTTP proxy and SOCKS5, on one port
    transparent: socket | None = None  # where the kernel redirects all other TCP
    dns_udp: socket | None = None
    dns_tcp: socket | None = None
