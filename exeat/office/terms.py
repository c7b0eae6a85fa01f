"""What an office is asked and what it answers, on one machine and over HTTP alike."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ConfigDict, Field

from broker.accounts import Account
from broker.approvals import Case
from broker.chains import sign_link
from exeat.config.access import Role
from policies.grants import Grant

type Row = dict[str, Any]
Texts = Annotated[tuple[str, ...], Field(max_length=1000)]


class _Order:
    """A misspelt key must not vanish, and leave a wider order behind."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class SignIn:
    """All that `exeat login` needs. None of it is secret."""

    issuer: str
    client_id: str
    scopes: tuple[str, ...]


@dataclass(frozen=True)
class Me:
    name: str
    kind: Literal["person", "program", "sidecar", "anonymous"]
    roles: dict[Role, list[str]]
    """With the teams in which each holds. "*" is every team."""
    runs: list[str]
    """What it may run a sidecar as, each with all below it: a path, `ISSUER:*` or `*`."""
    expires_at: float | None
    project: str


@dataclass(frozen=True, kw_only=True)
class Standing(Account):
    revoked: bool


@dataclass(frozen=True, kw_only=True)
class TopUp(_Order):
    agent: str
    """A name, or a path."""
    amounts: dict[str, int]
    """By meter, as the ledger counts it."""
    task: str | None = None
    issuer: str | None = None
    project: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class ToppedUp:
    account: Account
    """As it was before."""
    above: list[Account]


@dataclass(frozen=True)
class Shown:
    """A case with its query, and the start of its body."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64"
    )
    case: Case


@dataclass(frozen=True)
class Yes(_Order):
    seconds: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True)
class No(_Order):
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class Target(_Order):
    """What to revoke: an agent, a link's id or its start, or the last link of a chain."""

    agent: str | None = None
    link: str | None = None
    links: Texts = ()
    task: str | None = None
    issuer: str | None = None
    project: str | None = None
    unseen: bool = False


@dataclass(frozen=True)
class Outcome:
    what: str
    changed: bool
    remark: str = ""


@dataclass(frozen=True, kw_only=True)
class Acting(_Order):
    """A configured agent and perhaps its task; or a chain and perhaps the link of its task."""

    agent: str | None = None
    task: str | None = None
    links: Texts = ()
    task_link: str | None = None


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A link that only the holder of the one before it can sign."""

    name: str
    grant: dict[str, Any]
    issued_at: int
    expires_at: int
    task: bool = False
    unverified: bool = False

    def signed(self, key: Ed25519PrivateKey, previous: str, holder: Ed25519PublicKey) -> str:
        claims: dict[str, Any] = asdict(self) | {"grant": Grant.model_validate(self.grant)}
        return sign_link(key, holder=holder, previous=previous, **claims)


@dataclass(frozen=True)
class Tip:
    """The end of a chain that was presented."""

    path: str
    holder: str
    task: Draft | None


@dataclass(frozen=True, kw_only=True)
class Delegation(_Order):
    acting: Acting
    name: str
    holder: str
    """ed25519:..."""
    grant: dict[str, Any]
    """In an agent's keys."""
    ttl: Annotated[int, Field(gt=0)] | None = None
    unverified: bool = False


@dataclass(frozen=True)
class Delegated:
    links: tuple[str, ...]
    path: str
    expires_at: int


@dataclass(frozen=True, kw_only=True)
class Inquiry(_Order):
    acting: Acting
    method: Annotated[str, Field(max_length=100)]
    url: Annotated[str, Field(max_length=2**16)]
    secrets: Texts = ()
    push: Texts = ()
    graphql: str | None = None
    mcp: Texts = ()
    jsonrpc: Texts = ()
    trust: Literal["verified", "unverified"] | None = None
    at: Annotated[float, Field(ge=0, lt=2**33)] | None = None


@dataclass(frozen=True)
class LinkSays:
    agent: str
    allow: bool
    summary: str
    rules: dict[str, str]
    """Those that matched, as they are written, by place."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    request: str
    decision: Literal["allow", "deny", "ask"]
    links: list[LinkSays]
    asks: tuple[str, ...] = ()
    code: str | None = None
    status: int | None = None
    reason: str = ""
    hint: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class SecretsTrial(_Order):
    names: Texts = ()
    agent: str | None = None


@dataclass(frozen=True)
class SecretsReport:
    rows: list[Row]
    warnings: list[str]
