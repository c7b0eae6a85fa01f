"""The base of every configuration model, and the field types that the packages share."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationInfo,
)

from policies.units import parse_duration, parse_size


class Model(BaseModel):
    """Frozen, and strict about keys: a misspelt `deny` must not vanish."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _as_list(value: Any) -> Any:
    if value is None:
        return ()  # `key:` with nothing after it is an empty list, which grants nothing
    return (value,) if isinstance(value, str | dict) else value


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder") or Path.cwd()
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} names no user's home folder") from None


ONE_OR_MANY = BeforeValidator(_as_list)
"""Annotates a tuple field, so that one item may stand for a list of one."""

LOWER_CASE = BeforeValidator(
    lambda value: value.strip().lower() if isinstance(value, str) else value
)

Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[int, BeforeValidator(parse_duration)]

ConfigPath = Annotated[Path, AfterValidator(_beside_the_file)]
"""Relative to the `folder` in the validation context, which is the configuration file's."""

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
"""Of an agent, a task or a secret. Safe as one segment of a path."""
