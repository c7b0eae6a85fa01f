"""What a sidecar and the broker say to each other about a journal."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from broker.records import MAX_LINE
from policies.errors import ExeatError
from policies.model import Model

WRITER_PATTERN = r"^[0-9a-f]{16,32}$"

type End = Literal["rolled", "closed", "recovered"]


class Shipment(Model):
    """Whole lines of one of a writer's segments. The first registers the journal."""

    v: Literal[1] = 1
    writer: Annotated[str, Field(pattern=WRITER_PATTERN)]
    part: Annotated[int, Field(ge=1, lt=2**31)]
    """Which of the writer's segments."""
    offset: Annotated[int, Field(ge=0, lt=2**53)]
    """In bytes, within that segment."""
    lines: Annotated[str, Field(max_length=MAX_LINE)] = ""
    end: End | None = None
    """The segment ends here: another follows, its writer closed it, or its writer had died."""


class Receipt(BaseModel):
    """Where the broker's copy ends. All before it is stored and signed."""

    part: int
    size: int
    ended: bool


class Rejected(ExeatError):
    """The broker will never take this shipment, so there is no use in sending it again."""
