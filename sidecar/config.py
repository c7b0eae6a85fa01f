"""The sidecar's part of `exeat.yaml`: how upstreams are reached, and its limits."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from policies.errors import Refusal
from policies.grants import Host
from policies.hosts import Endpoint, canonical_host, is_address
from policies.model import ONE_OR_MANY, ConfigPath, Model, Name, Seconds, Size


def _name(text: str) -> str:
    try:
        return canonical_host(text.strip())
    except Refusal as refusal:
        raise ValueError(refusal.reason) from None


def _address(text: str) -> str:
    address = _name(text)
    if not is_address(address):
        raise ValueError(f"{text!r} is not an IP address")
    return address


def _proxy_url(text: str) -> str:
    url = urlsplit(text)
    if "@" in url.netloc:
        raise ValueError("keep the password out of this file: name a secret in `credentials`")
    if url.scheme not in ("http", "https") or not url.hostname or url.path.strip("/"):
        raise ValueError("write the proxy as http://host:port or https://host:port")
    port = url.port or (443 if url.scheme == "https" else 80)
    return f"{url.scheme}://{Endpoint(_name(url.hostname), port)}"


class ProxyConfig(Model):
    """A corporate proxy through which upstream connections are tunnelled."""

    url: Annotated[str, AfterValidator(_proxy_url)]
    credentials: Name | None = None
    """A secret whose value is `user:password`."""
    ca_file: ConfigPath | None = None
    """Trusted for the proxy itself, and for upstreams reached through it if it inspects TLS."""
    bypass: Annotated[tuple[Host, ...], ONE_OR_MANY] = ()
    resolves: bool = False
    """Leave DNS to the proxy. The sidecar then can't check the address behind a name."""


Addresses = Annotated[
    tuple[Annotated[str, AfterValidator(_address)], ...], Field(min_length=1), ONE_OR_MANY
]


class UpstreamConfig(Model):
    ca_file: ConfigPath | None = None
    hosts: dict[Annotated[str, AfterValidator(_name)], Addresses] = Field(default_factory=dict)
    proxy: ProxyConfig | None = None


class Limits(Model):
    """What one sandbox may take of the sidecar."""

    connections: Annotated[int, Field(ge=1)] = 1024
    header_bytes: Annotated[Size, Field(ge=1024, le=2**20)] = 64 * 1024
    header_timeout: Seconds = 30
    """For a client to finish its handshake, or a request's head once begun."""
    connect_timeout: Seconds = 15
    """For DNS, and again for the connection and its handshake."""
    idle_timeout: Seconds = 900
    """With no byte in either direction. There is no limit on a request's total time."""
    delegation_depth: Annotated[int, Field(ge=0, le=15)] = 4
    """Generations of sub-agents below the one that was launched."""
    delegates: Annotated[int, Field(ge=0, le=10_000)] = 128
    """Sub-agents alive at once below it."""
