"""The `collectors` section of `exeat.yaml`."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from policies.config import TokenPlace, Url
from policies.model import LOWER_CASE, ONE_OR_MANY, ConfigPath, Model, Seconds

Kind = Literal["requests", "acts", "findings"]
Format = Literal["otlp", "ocsf", "jsonl"]

_HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,128}$")]
_FRAMING = ("host", "content-type", "content-length", "content-encoding", "transfer-encoding")


class Collector(Model):
    model_config = ConfigDict(hide_input_in_errors=True)  # it may hold a token by mistake

    url: Url
    """Where batches are posted. For `otlp`, a URL with no path gets /v1/logs."""
    format: Annotated[Format, LOWER_CASE] = "otlp"
    """OTLP/HTTP logs in JSON; or lines of JSON, as OCSF events or as `exeat audit` gives them."""
    send: Annotated[tuple[Kind, ...], ONE_OR_MANY, Field(min_length=1)] = (
        "requests",
        "acts",
        "findings",
    )
    """What it is sent."""
    token: TokenPlace | None = None
    """env:NAME or file:PATH. It is read again for each batch."""
    token_header: _HeaderName = "Authorization"
    """The header that carries the token."""
    token_scheme: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9-]{0,64}$")] | None = None
    """The word before the token. By default Bearer in Authorization, and none in another header."""
    headers: dict[_HeaderName, Annotated[str, StringConstraints(pattern=r"^[ -~]{0,1024}$")]] = (
        Field(default_factory=dict)
    )
    """Further headers that hold no secret, such as a tenant's name."""
    ca_file: ConfigPath | None = None
    """Vouches for the collector's certificate, in place of the system's roots."""
    gzip: bool = True
    """Whether batches are compressed."""
    batch: Annotated[int, Field(ge=1, le=5000)] = 500
    """The most records in one request."""
    timeout: Annotated[Seconds, Field(ge=1, le=300)] = 30
    """How long one request may take in all."""

    @model_validator(mode="after")
    def _own_headers(self) -> Self:
        for name in (*self.headers, self.token_header):
            if name.lower() in _FRAMING:
                raise ValueError(f"exeat sets the header {name} itself")
        for name in self.headers:
            if name.lower() in ("authorization", self.token_header.lower()):
                raise ValueError(f"keep {name} out of the file: give token: env:NAME or file:PATH")
        return self
