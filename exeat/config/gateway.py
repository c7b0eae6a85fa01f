"""The `gateway` section of `exeat.yaml`."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from exeat.config.service import Tls
from policies.errors import Refusal
from policies.hosts import Endpoint, parse_endpoint
from policies.model import Model, Seconds

DAY = 86400


def gateway_url(text: str) -> str:
    url = urlsplit(text.strip())
    if url.scheme not in ("https", "http") or "@" in url.netloc or url.path.strip("/") or url.query:
        raise ValueError("write the gateway as https://HOST:PORT, with no password or path")
    try:
        return f"{url.scheme}://{endpoint_of(text.strip())}"
    except Refusal as refusal:
        raise ValueError(refusal.reason) from None


def endpoint_of(url: str) -> Endpoint:
    parts = urlsplit(url)
    return parse_endpoint(parts.netloc, 443 if parts.scheme == "https" else 80)


class GatewayConfig(Model):
    url: Annotated[str, AfterValidator(gateway_url)] | None = None
    """Where sandboxes reach the gateway, as https://HOST:PORT."""
    tls: Tls | None = None
    """The listener's certificate. By default, one from the CA that sandboxes are given."""
    idle: Annotated[Seconds, Field(le=DAY)] = 300
    """A worker forgets a credential that has had no connection for so long, until its next."""
    max_ttl: Annotated[Seconds, Field(le=3650 * DAY)] = 30 * DAY
    """The longest that a credential may last."""
