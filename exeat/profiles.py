"""What `exeat.yaml` says of sandboxes: profiles, floors and prices. See `docs/profiles.md`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from broker.keyfiles import PREFIX, parse_public_keys
from policies.budgets import Quantity
from policies.errors import ExeatError
from policies.model import LOWER_CASE, ONE_OR_MANY, Model, Name, Seconds, Size

DEFAULT_TTL = 8 * 3600
MAX_MOUNTS = 100
MAX_CONFIRMED_KEYS = 10_000

Level = Annotated[Literal["process", "container", "kernel", "vm"], LOWER_CASE]
Floor = Annotated[Literal["none", "process", "container", "kernel", "vm"], LOWER_CASE]
_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class Profile(Model):
    version: Annotated[int, Field(ge=1, le=10**9)]
    runtime: Name | None = None
    isolation_level: Level | None = None
    image: _Text | None = None
    workspace: Annotated[Literal["isolated", "ro", "rw"], LOWER_CASE] = "rw"
    mounts: Annotated[tuple[_Text, ...], Field(max_length=MAX_MOUNTS), ONE_OR_MANY] = ()
    cpus: Annotated[Quantity, Field(ge=0.01, le=4096)] | None = None
    memory: Size | None = None
    processes: Annotated[int, Field(ge=8, le=2**22)] | None = None
    ttl: Seconds = DEFAULT_TTL
    persistence: Annotated[Literal["ephemeral", "persistent", "checkpoint"], LOWER_CASE] = (
        "persistent"
    )
    """What becomes of a lasting sandbox's files when it is idle, or its manager stops."""
    idle: Seconds = 900
    """A lasting sandbox that is unused for so long is hibernated or, if ephemeral, removed."""
    setup: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """A shell script that is run once in each new lasting sandbox."""
    setup_agent: Name | None = None
    """The agent whose rights and budget `setup` uses. With none, it has no network."""
    setup_timeout: Seconds = 600
    """After this, `setup` has failed."""
    pool: Annotated[int, Field(ge=0, le=1000)] = 0
    """How many lasting sandboxes are kept ready, with `setup` already run."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_blank(cls, data: Any) -> Any:
        """A template that left a limit blank would lift it."""
        for key, value in data.items() if isinstance(data, dict) else ():
            if value is None and key != "mounts" and key in cls.model_fields:
                raise ValueError(f"{key} is empty; fill it in or remove it")
        return data

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.runtime and self.isolation_level:
            raise ValueError("give runtime or isolation_level, not both")
        if self.memory is not None and self.memory < 32 * 10**6:
            raise ValueError("memory must be 32MB or more; write it with its unit, like 2GB")
        if self.setup_agent and not self.setup:
            raise ValueError("setup_agent is the agent that runs setup, and there is no setup")
        return self


class Floors(Model):
    """The least isolation for each tier of trust."""

    verified: Floor = "none"
    unverified: Floor = "vm"


class Prices(Model):
    """In whichever currency the budgets' `cost` is."""

    cpu_second: Quantity
    memory_hour: Quantity


def _one_key(text: str) -> str:
    try:
        if text.startswith((PREFIX, "ssh-ed25519 ")) and parse_public_keys(text.encode(), "this"):
            return text
    except ExeatError as error:
        raise ValueError(f"{error.reason}; {error.hint}") from None
    raise ValueError(f"write the public key itself, like {PREFIX}…, as `exeat key show` prints it")


ConfirmedKeys = Annotated[
    tuple[Annotated[str, AfterValidator(_one_key)], ...],
    Field(max_length=MAX_CONFIRMED_KEYS),
    ONE_OR_MANY,
]
