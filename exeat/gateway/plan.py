"""What the supervisor and its workers say to each other: lines of JSON on a socket pair."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sidecar.engines.choice import EngineName

BEAT = 0.25  # seconds between a worker's reports

type Command = Literal["reload", "drain", "stop"]


class Plan(BaseModel):
    """A worker's one argument. The sockets are descriptors that it inherits."""

    config: Path | None
    proxy: int
    admin: int | None
    hosts: list[str]
    """By which sandboxes reach it."""
    plain: bool
    engine: EngineName
    drain: int
    workers: int


class Report(BaseModel):
    ready: bool = False
    metrics: str = ""
