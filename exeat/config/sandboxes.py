"""The `sandboxes` section of `exeat.yaml`: the manager of lasting sandboxes."""

from typing import Annotated

from pydantic import Field

from exeat.config.service import Tls
from policies.config import Url
from policies.model import ConfigPath, Model, Name, Seconds, Size

_Count = Annotated[int, Field(ge=1, le=10**8)]


class Host(Model):
    url: Url
    """Where its manager listens."""
    ca_file: ConfigPath | None = None
    """Vouches for the manager's certificate, in place of the system's roots."""
    identity: str | None = None
    """As whom it joins the broker. By default `token:` and the host's name here."""


class SandboxesConfig(Model):
    ttl: Seconds = 30 * 86400
    """After this a sandbox is removed with its files, unless its profile has a `ttl`."""
    command_timeout: Seconds = 3600
    """For a command that is given no time-out."""
    max_sandboxes: _Count = 1000
    """On this host, hibernated ones included and the pools left out."""
    max_commands: Annotated[int, Field(ge=1, le=256)] = 64
    """At once in one sandbox, with those that have left a process running."""
    max_snapshots: _Count = 20
    """Of one sandbox, besides its automatic checkpoints."""
    max_transfer: Size = 2 * 10**9
    """The size of one file or archive that is copied in or out."""
    max_snapshot: Size = 20 * 10**9
    """The data in one snapshot or fork."""
    max_files: _Count = 1_000_000
    """Files and folders in one archive, snapshot or fork."""
    listen: str | None = None
    """ADDR:PORT, for callers on other machines. Any address but loopback needs `tls`."""
    tls: Tls | None = None
    """The certificate and key for `listen`."""
    hosts: dict[Name, Host] = Field(default_factory=dict, max_length=256)
    """In a broker's file: the managers that its console shows."""
