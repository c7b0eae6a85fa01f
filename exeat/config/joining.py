"""The `broker` section of `exeat.yaml`: the fleet that this machine joins."""

from policies.config import TokenPlace, Url
from policies.model import ConfigPath, Model


class BrokerLink(Model):
    url: Url
    """Of `exeat broker`."""
    token: TokenPlace | None = None
    """Where this sidecar's enrolment or service-account token is: env:NAME or file:PATH."""
    ca_file: ConfigPath | None = None
    """Vouches for the broker's certificate, in place of the system's roots."""
    strict: bool = False
    """The broker has each decision before the request leaves."""
