"""What the manager's routes take and give, besides the types in `terms`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from exeat.sandboxes.terms import PoolInfo, SandboxInfo, Scope, Visibility
from policies.model import Name

MAX_INPUT = 16 * 2**20

_Side = Annotated[int, Field(ge=0, lt=2**16)]


class Body(BaseModel):
    """An unknown member is refused: ignoring `approval`, misspelt, would run the command."""

    model_config = ConfigDict(extra="forbid", val_json_bytes="base64")


class Wish(Body):
    """A sandbox that is wanted. Whoever asks will own it."""

    name: str | None = None
    profile: Name | None = None
    agent: Name | None = None
    task: str | None = None
    team: Name | None = None
    """By default the agent's, or else the caller's only one."""
    visibility: Visibility | None = None
    """By default `team` for the scopes `agent` and `shared`, and otherwise `private`."""
    scope: Scope | None = None
    """With one, a sandbox that has this scope and key already is returned."""
    key: str = ""
    ttl: int | None = None
    reuse: bool = False
    """If the caller owns a sandbox of this name, it is returned."""


class Forking(Body):
    name: str | None = None
    agent: Name | None = None
    task: str | None = None
    snapshot: str | None = None
    team: Name | None = None
    visibility: Visibility | None = None
    scope: Scope | None = None
    key: str = ""
    ttl: int | None = None


class Obtained(BaseModel):
    sandbox: SandboxInfo
    created: bool


class Attaching(Body):
    agent: Name
    task: str | None = None


class Naming(Body):
    name: str | None = None


class Restoring(Body):
    snapshot: str


class Size(Body):
    rows: _Side
    columns: _Side


class Command(Body):
    argv: list[str]
    agent: str | None = None
    cwd: str | None = None
    env: dict[str, str] | None = None
    timeout: float | None = None
    input: Annotated[bytes, Field(max_length=MAX_INPUT)] | None = None
    """All of its input, in base64."""
    stdin: bool = False
    """Its input will follow in requests of its own."""
    terminal: Size | None = None
    approval: bool = False
    """It starts only once a person has approved it."""


class Signalling(Body):
    signal: int


class Ending(BaseModel):
    end: bool = False
    """Close the input after this."""


class Place(BaseModel):
    path: str = ""
    """Below /workspace."""


class NewFile(Place):
    mode: Annotated[int, Field(ge=0, le=0o777)] = 0o644


class Overview(BaseModel):
    project: str
    caller: str
    """The name under which the caller owns sandboxes."""
    agents: list[str]
    """Those that the caller may attach."""
    profiles: list[str]
    pools: list[PoolInfo]
    stale: bool
    """The configuration file has changed, and the change was refused."""
