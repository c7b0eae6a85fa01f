"""What a caller asks of the manager, and what it is told. Times are seconds since the epoch."""

from dataclasses import dataclass
from typing import Literal

from policies.errors import ExeatError

WORKSPACE = "/workspace"
"""Where a sandbox's commands find its files."""

type Scope = Literal["conversation", "user", "agent", "shared"]
type Visibility = Literal["private", "team", "everyone"]
type Persistence = Literal["ephemeral", "persistent", "checkpoint"]
type State = Literal["starting", "running", "hibernated"]


class NotFound(ExeatError):
    """There is no such sandbox, snapshot, attached agent or file."""


class Conflict(ExeatError):
    """A name is taken, or a sandbox is not in a state for this."""


class OverLimit(ExeatError):
    """One of the limits in `sandboxes:` would be passed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """A sandbox that is wanted."""

    owner: str
    name: str | None = None
    """Unique on this host. With none, the sandbox goes by its id."""
    profile: str | None = None
    """With none, the agent's own, or else the defaults."""
    agent: str | None = None
    """Is attached at once."""
    task: str | None = None
    team: str | None = None
    visibility: Visibility = "private"
    scope: Scope | None = None
    key: str = ""
    ttl: int | None = None
    """Seconds, and no more than the profile allows."""


@dataclass(frozen=True, slots=True)
class Attachment:
    agent: str
    task: str | None
    path: str
    """The names on its chain, such as `lead/reviewer`."""
    by: str


@dataclass(frozen=True, slots=True)
class Snapshot:
    name: str
    created_at: float
    size: int
    """Bytes of data in its files."""
    automatic: bool = False
    """Taken at hibernation, under `persistence: checkpoint`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxInfo:
    id: str
    name: str
    state: State
    owner: str
    team: str | None
    visibility: Visibility
    scope: Scope | None
    key: str
    profile: str | None
    runtime: str
    isolation: str
    persistence: Persistence
    agents: tuple[Attachment, ...]
    snapshots: tuple[Snapshot, ...]
    commands: int
    """How many are running."""
    warm: bool
    """Whether it came from a pool."""
    forked_from: str | None
    created_at: float
    used_at: float
    expires_at: float


@dataclass(frozen=True, slots=True)
class Output:
    stream: Literal["stdout", "stderr"]
    """All of a terminal's output is `stdout`."""
    data: bytes


@dataclass(frozen=True, slots=True)
class Exit:
    code: int
    """As a shell gives it. If stopped: 124 for a time-out, 123 for a budget, or else 137."""
    stopped: str | None = None
    """Why exeat ended it: `timeout`, `killed`, `detached`, `hibernated`, `budget_spent`, …"""


@dataclass(frozen=True, slots=True)
class FileInfo:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified_at: float


@dataclass(frozen=True, slots=True)
class PoolInfo:
    profile: str
    size: int
    ready: int
    problem: str | None
    """Why the last one could not be made."""
