"""What is asked for, kept and handed out. These are the API's bodies too."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints

from exeat.profiles import Floor
from policies.model import Model, Name

MAX_SESSIONS = 10_000  # credentials in use at one worker

Id = Annotated[str, StringConstraints(pattern="^[0-9a-f]{16}$")]
Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
_Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:/@-]{0,252}$")]
_Placeholder = Annotated[str, StringConstraints(pattern=r"^[!-~]{16,4096}$")]


class Order(Model):
    agent: Name
    task: Name | None = None
    ttl: Annotated[int, Field(ge=1, le=2**32)] | None = None
    """In seconds. By default, as long as the agent's chain lasts."""
    sandbox: _Label | None = None
    """Its name in the log. By default, the credential's id."""
    isolation: Floor = "none"
    """On the launcher's word."""
    runtime: Name = "gateway"
    profile: _Label | Literal[""] = ""
    placeholders: Annotated[dict[Name, _Placeholder], Field(max_length=1000)] = Field(
        default_factory=dict
    )
    """By the secret's name, any that the sandbox has been given already."""


class Credential(BaseModel):
    id: str
    project: str
    agent: str
    path: str
    """Of its chain, with the task."""
    task: str | None
    sandbox: str
    isolation: str
    runtime: str
    profile: str
    launched_by: str
    created_at: int
    expires_at: int


class Admission(Credential):
    """What a gateway needs to serve it."""

    placeholders: dict[str, str]


class Issued(BaseModel):
    """All that a sandbox is given. The password is kept nowhere."""

    credential: Credential
    password: str = Field(repr=False)
    url: str | None
    ca_pem: str
    environment: dict[str, str]
    """The placeholders, in their variables."""
    settings: dict[str, str]
    """The variables that point package managers at the registries that it may reach."""
    git: dict[str, str]
    """git's GIT_CONFIG_* variables."""
    warnings: list[str]


class Charter(BaseModel):
    """What makes a process a gateway."""

    ca: str = Field(repr=False)
    """The key and then the certificate."""
    url: str | None


class Proof(Model):
    id: Id
    sha256: Digest
    """Of the password."""


class Roll(Model):
    ids: Annotated[list[Id], Field(max_length=MAX_SESSIONS)]


class Standing(BaseModel):
    gone: list[str]
    ca: str
    """Changes when the CA is replaced."""
