"""What a sidecar and the broker say to each other. The paths' `v1` is the version of all this.

The broker refuses a key that it does not know. A sidecar passes over one, so that the broker can
be upgraded first.
"""

from typing import Annotated, Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field

from broker import keys
from broker.approvals import Answer
from broker.chains import MAX_DEPTH, Chain, verify_chain
from broker.leases import UNCAPPED, Granted
from policies.errors import Code, Refusal
from policies.model import Model, Name

ROOT = "/v1/sidecar"
MAX_BATCH = 250  # renewals, or holders of secrets, in one call

Id = Annotated[str, Field(pattern=r"^[0-9a-f]{12,64}$")]
PublicKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{43}$")]
Links = Annotated[tuple[str, ...], Field(max_length=MAX_DEPTH)]
_Amount = Annotated[int, Field(ge=0, le=UNCAPPED)]
_Text = Annotated[str, Field(max_length=2**17)]


class Reply(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Fault(Reply):
    """Why one item of a batch was refused."""

    code: str
    reason: str
    hint: str = ""

    @classmethod
    def of(cls, refusal: Refusal) -> "Fault":
        return cls(code=refusal.code, reason=refusal.reason, hint=refusal.hint)

    def refusal(self) -> Refusal:
        code = Code(self.code) if self.code in Code else Code.INTERNAL_ERROR
        return Refusal(code, self.reason, self.hint)


# Joining.


class Charter(Reply):
    """The configuration, as far as it concerns one identity."""

    edition: str
    identity: str
    name: str
    strict: bool
    project: str
    runs: dict[str, str]
    """The agents that it may run, each with a stamp of its rights. `sections` has ancestors too."""
    sections: dict[str, Any]
    """As in `exeat.yaml`, less every source and path."""
    certificates: dict[str, str]
    """The content of each `ca_file`, by what it vouches for: upstream, proxy or opa."""
    rules: dict[str, Any]
    """The policy's bundles."""


class Terms(Reply):
    writer: str
    offline: float
    """Seconds for which a sidecar may carry on without news."""
    report: float
    """Seconds between reports of what was spent."""


class Listening(Model):
    every: Annotated[float, Field(ge=0.1, le=5)] = 5
    """Seconds between lines, when nothing changes."""


class News(Reply):
    """One line of the stream."""

    at: float
    """The broker last read its stores this many seconds after the stream was asked for."""
    edition: str
    paths: list[tuple[str, str, str]] | None = None
    """With `links`, all that is revoked, if that has changed: issuer, project and path."""
    links: list[str] = Field(default_factory=list)
    recalls: list[tuple[str, str, str]] = Field(default_factory=list)
    """Accounts on which somebody waits for blocks that others hold."""


# Bindings.


class Asking(Model):
    holder: PublicKey
    agent: Name
    task: Annotated[str, Field(max_length=256)] | None = None
    until: Annotated[int, Field(ge=0, lt=2**37)] | None = None
    stamp: Id | None = None
    """The agent's, in the asker's charter."""
    follows: Id | None = None
    """The binding that this renews, whose launcher it keeps."""
    vacancy: tuple[Name, Id] | None = None
    """The sandbox and key for which a launcher has ordered this agent."""


class Presenting(Model):
    links: Annotated[Links, Field(min_length=1)]
    time: Annotated[int, Field(ge=0, lt=2**37)]
    proof: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{86}$")]
    """The holder's signature of `challenge`."""


def challenge(identity: str, links: tuple[str, ...], time: int) -> bytes:
    """It names the sidecar, so that no other can use the proof. No link could be spelt so."""
    return f"exeat binding 1\0{identity}\0{time}\0{links[-1]}".encode(errors="replace")


class Attested(Reply):
    """A chain that the broker has verified."""

    links: tuple[str, ...] = Field(repr=False)
    issuer: str
    key: str
    verified: bool
    launched_by: str
    """Empty for a gateway, which knows who made each credential."""

    def chain(self, now: float) -> Chain:
        key = Ed25519PublicKey.from_public_bytes(keys.decode(self.key))
        chain = verify_chain(self.links, {self.issuer: [key]}, now)
        return chain if self.verified else chain.unverified()


class Binding(Attested):
    id: str = Field(repr=False)
    """Known only to the sidecar that asked, though others may share its identity."""


class Ref(Model):
    """A chain that is bound to the asker, with any links that it has added."""

    binding: Id
    more: Links = ()

    @property
    def size(self) -> int:
        return sum(map(len, self.more))


class Unbinding(Model):
    bindings: Annotated[tuple[Id, ...], Field(max_length=MAX_BATCH)]


# Budget.


class Lease(Model):
    chain: Ref
    id: Id
    hour: Annotated[str, Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}$")]
    claims: Annotated[
        dict[Name, tuple[_Amount, _Amount, _Amount, _Amount, _Amount, _Amount, bool]],
        Field(min_length=1, max_length=16),
    ]
    """By meter: spent, ceiling, reported, need, take, want, and whether it queues."""
    last: bool
    serial: _Amount


class Leases(Model):
    leases: Annotated[list[Lease], Field(max_length=MAX_BATCH)]


class Leased(Reply):
    granted: dict[str, Granted] = Field(default_factory=dict)
    fault: Fault | None = None
    void: bool = False
    """The ledger will never take this lease again."""


# Secrets.


class Want(Model):
    chain: Ref
    holder: Id
    """The same across renewals of the chain, so that a Vault lease outlasts them."""
    names: Annotated[tuple[Name, ...], Field(max_length=1000)]
    """With none, the holder has ended."""


class Wants(Model):
    wants: Annotated[list[Want], Field(max_length=MAX_BATCH)]


class Value(Reply):
    value: bytes = Field(repr=False)
    fields: tuple[tuple[str, bytes, bool], ...] = Field(repr=False)
    """Each with whether it is scrubbed from replies."""
    source: str
    version: str
    hosts: tuple[str, ...]
    """Where alone it may go, whatever the sidecar's charter says."""


class Given(Reply):
    value: Value | None = None
    lifetime: float | None = None
    fault: Fault | None = None


# Approvals.


class Filing(Model):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    chain: Ref
    id: Id
    sandbox: Annotated[str, Field(max_length=256)]
    likeness: _Text
    summary: _Text
    method: Annotated[str, Field(pattern=r"^[!-~]{0,64}$")]
    url: Annotated[str, Field(pattern=r"(?s)^[a-z0-9+]+://[\w.:\[\]-]+([/?].*)?$")]
    secrets: Annotated[tuple[Name, ...], Field(max_length=1000)]
    asks: Annotated[tuple[_Text, ...], Field(max_length=1000)]
    body: bytes
    body_is_whole: bool


class Answered(Reply):
    answer: Answer | None


class Holding(Model):
    cases: Annotated[tuple[Id, ...], Field(max_length=20_000)]
