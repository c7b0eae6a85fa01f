"""What the policy is asked, and what it answers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from policies.errors import Code
from policies.grants import Grant
from policies.hosts import Endpoint

type Protocol = Literal["https", "http", "tcp", "tls"]

type Kind = Literal["graphql", "rpc"]

TUNNELS = ("tcp", "tls")

TOOL_CALL = "tools/call"
# MCP's messages that have no method. No real one can be spelt with a space.
MCP_LISTEN, MCP_CLOSE, MCP_RESPONSE = "http get", "http delete", "rpc response"
MCP_SESSION = (
    *(MCP_LISTEN, MCP_CLOSE, MCP_RESPONSE),
    *("initialize", "server/discover", "ping", "logging/setLevel", "tools/list"),
    *("notifications/**", "subscriptions/listen"),
)


class RefUpdate(NamedTuple):
    ref: str
    action: Literal["create", "update", "delete"]


class Git(NamedTuple):
    """A request of git's HTTP protocol. `other` is its old, file by file form."""

    repo: str
    service: Literal["fetch", "push", "other"]
    method: str  # the one that git uses for this step
    updates: tuple[RefUpdate, ...] | None = ()  # None: a push whose refs could not be read


class Call(NamedTuple):
    """One thing that a body asks for."""

    kind: Kind
    action: str  # a GraphQL operation's type, or a JSON-RPC method
    name: str  # a root field, or an MCP tool, or empty


class Intent(NamedTuple):
    """A body that has been looked at: the `kinds` as which it could be read, and what it asks."""

    kinds: tuple[Kind, ...]
    calls: tuple[Call, ...]


class Question(NamedTuple):
    """All that a policy can read of a request, and so also the key of the decision cache.

    `methods` and `paths` hold every reading, the plain one first. A tunnel has one empty of each.
    """

    protocol: Protocol
    host: str
    port: int
    methods: tuple[str, ...] = ("",)
    paths: tuple[str, ...] = ("",)
    secrets: tuple[str, ...] = ()
    foreign: bool = False  # carries a credential that the sidecar did not issue
    git: Git | None = None
    intent: Intent | None = None

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.host, self.port)


@dataclass(frozen=True, slots=True)
class Subject:
    """Who is asking: each link's name and grant, root first, and where the agent runs."""

    links: tuple[tuple[str, Grant], ...]
    project: str = ""
    trust: str = "verified"
    task: str | None = None
    sandbox: str = ""
    runtime: str = ""
    launched_by: str = ""
    issuer: str = ""
    isolation: str = "none"

    def path(self, through: int | None = None) -> str:
        """The agent's path, or that of the link at index `through`."""
        end = None if through is None else through + 1
        return "/".join(name for name, _ in self.links[:end])


type Why = Literal[
    "allowed", "deny_rule", "hidden", "secret", "credentials", "some_readings", "no_rule"
]


@dataclass(frozen=True, slots=True)
class Verdict:
    """What one link said. `rules` index its `allow` list, or its `deny` list for `deny_rule`."""

    why: Why
    rules: tuple[int, ...] = ()

    @property
    def place(self) -> str | None:
        """Of the first rule that matched: `allow[0]`."""
        kind = "deny" if self.why == "deny_rule" else "allow"
        return f"{kind}[{self.rules[0]}]" if self.rules else None


@dataclass(frozen=True, slots=True)
class Decision:
    allow: bool
    verdicts: tuple[Verdict, ...]
    ranges: tuple[tuple[str, ...], ...] = ()
    """A non-public address must lie in one range from each of these groups."""
    objection: tuple[Code, tuple[str, ...]] | None = None
    """Why the team's Rego refused what the chain allowed."""
    asks: tuple[str, ...] = ()
    """Why a person must approve first, even though `allow` is true."""
    unread: tuple[Kind, ...] = ()
    """What a rule would look for in the body. Unless this is a plain yes, read it and ask again."""
    detail: dict[str, Any] | None = None
    """For the audit record."""
