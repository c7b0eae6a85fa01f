"""A PostgreSQL login. The sidecar's PostgreSQL engine uses it; no HTTP request can."""

from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from policies.hosts import HostPattern
from tokenizer.config import FieldNames, HeaderNames, Hosts, SecretConfig, Shape, Variable
from tokenizer.context import Context
from tokenizer.material import Material
from tokenizer.secret import unavailable

PORT = 5432
STAND_IN_USER = "exeat"


def _with_ports(hosts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(host if HostPattern.parse(host).port else f"{host}:{PORT}" for host in hosts)


class Postgres(SecretConfig):
    """The source holds `username` and `password` or, if `user` is given, the password alone."""

    login: ClassVar[bool] = True
    public: ClassVar[tuple[str, ...]] = ("user",)

    env: Variable = "PGPASSWORD"
    hosts: Annotated[Hosts, AfterValidator(_with_ports)]
    headers: HeaderNames = ()
    query: FieldNames = ()
    shape: Shape | None = Field(default_factory=Shape)  # a password's length helps a guesser
    user: Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]{1,63}$")] | None = None

    def variables(self, placeholder: str) -> dict[str, str]:
        user = {"PGUSER": self.user or STAND_IN_USER} if self.env == "PGPASSWORD" else {}
        return {self.env: placeholder, **user}

    def derive(self, material: Material, context: Context) -> Material:
        if self.user:
            password = material.field("password") if material.fields else material.value
            return Material(password, {"user": self.user.encode()})
        user = material.field("username")
        if not user or b"\0" in user:
            raise unavailable("its username is empty, or holds a NUL")
        return Material(material.field("password"), {"user": user}, hidden=(user,))

    @model_validator(mode="after")
    def _only_for_logging_in(self) -> Self:
        if self.headers or self.query:
            raise ValueError("a PostgreSQL password never goes in headers or query; remove them")
        return self
