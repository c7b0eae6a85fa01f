"""What an office is asked and what it answers, on one machine and over HTTP alike."""

from typing import Literal

from pydantic import BaseModel

from exeat.config.access import Role


class SignIn(BaseModel):
    """All that `exeat login` needs. None of it is secret."""

    issuer: str
    client_id: str
    scopes: tuple[str, ...]


class Me(BaseModel):
    name: str
    kind: Literal["person", "program", "sidecar", "anonymous"]
    roles: dict[Role, list[str]]
    """With the teams in which each holds. "*" is every team."""
    expires_at: float | None
    project: str
