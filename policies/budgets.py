"""The caps that a grant may put on what its holder spends."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from policies.model import LOWER_CASE, Model, Size

Window = Annotated[Literal["hour", "day", "month", "total"], LOWER_CASE]


class Budget(Model):
    """A cap on bytes in both directions, for each UTC calendar window."""

    bytes: Size | None = None
    per: Window = "day"

    @model_validator(mode="after")
    def _caps_something(self) -> Self:
        if self.bytes is None:
            raise ValueError("a budget needs a cap, as in {bytes: 500MB}")
        return self
