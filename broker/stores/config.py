"""The `stores` section of `exeat.yaml`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from policies.errors import ExeatError
from policies.model import ONE_OR_MANY, ConfigPath, Model, Name


def _parts(url: str, schemes: tuple[str, ...], like: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise ValueError(f"write the URL like {like}")
    if parts.password is not None or re.search("[?&]password=", url):
        raise ValueError("the URL must not hold a password; add password: env:NAME or file:PATH")
    return parts


def _redis_url(url: str) -> str:
    like = "rediss://redis.internal:6379/0"
    parts = _parts(url, ("redis", "rediss"), like)
    if parts.query or not re.fullmatch("/?|/[0-9]{1,4}", parts.path):
        raise ValueError(f"only a database's number may follow the port, as in {like}")
    return url


def _postgres_url(url: str) -> str:
    _parts(url, ("postgresql", "postgres"), "postgresql://exeat@db.internal:5432/exeat")
    return url


def _source(text: str, info: ValidationInfo) -> str:
    kind, _, where = text.partition(":")
    if kind not in ("env", "file") or not where:
        raise ValueError("say where the password is, as env:NAME or file:PATH")
    folder: Path = (info.context or {}).get("folder") or Path.cwd()
    return text if kind == "env" else f"file:{folder / os.path.expanduser(where)}"


def _url_alone(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


Password = Annotated[str, AfterValidator(_source)]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]


class RedisConfig(Model):
    model_config = ConfigDict(hide_input_in_errors=True)  # it may hold a password by mistake

    url: RedisUrl | None = None
    """As in redis://HOST:6379/0, or rediss:// for TLS. A user's name may come before the host."""
    sentinels: Annotated[tuple[RedisUrl, ...], ONE_OR_MANY] = ()
    """In place of `url`. The first one's scheme, user and database also apply to the master."""
    master: Name | None = None
    """The name under which the Sentinels watch the master."""
    password: Password | None = None
    """env:NAME or file:PATH."""
    sentinel_password: Password | None = None
    """env:NAME or file:PATH, if the Sentinels ask for one."""
    ca_file: ConfigPath | None = None
    """Authorities to trust for TLS, beside the system's."""

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if bool(self.url) == bool(self.sentinels) or bool(self.sentinels) != bool(self.master):
            raise ValueError("give either url, or sentinels and master")
        schemes = {urlsplit(url).scheme for url in self.sentinels or [self.url or ""]}
        if "redis" in schemes and (self.ca_file or len(schemes) > 1):
            raise ValueError("redis:// has no TLS; write each URL with rediss://")
        return self


class PostgresConfig(Model):
    model_config = ConfigDict(hide_input_in_errors=True)

    url: Annotated[str, AfterValidator(_postgres_url)]
    """As in postgresql://USER@HOST:5432/DATABASE, with any of libpq's parameters."""
    password: Password | None = None
    """env:NAME or file:PATH."""
    ca_file: ConfigPath | None = None
    """Demand TLS, and a certificate for the host from one of these authorities."""
    connections: Annotated[int, Field(ge=4, le=500)] = 16
    """The most that one replica opens."""


class StoresConfig(Model):
    """With neither, the broker keeps everything in files in its state folder."""

    model_config = ConfigDict(hide_input_in_errors=True)

    redis: Annotated[RedisConfig | None, BeforeValidator(_url_alone)] = None
    """Holds the working copy of the ledger and the revocations, and the approvals."""
    postgres: Annotated[PostgresConfig | None, BeforeValidator(_url_alone)] = None
    """Holds the audit log, and all that must outlast Redis."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.redis is None) != (self.postgres is None):
            missing = "postgres" if self.redis else "redis"
            raise ValueError(f"{missing} is missing: a fleet needs both redis and postgres")
        return self


def read_password(source: str | None, of: str) -> str | None:
    if source is None:
        return None
    kind, _, where = source.partition(":")
    try:
        text = os.environ.get(where, "") if kind == "env" else Path(where).read_text()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise ExeatError(f"cannot read the password of {of} from {source}: {cause}") from None
    if not (password := text.rstrip("\r\n")):
        raise ExeatError(f"{source} holds no password for {of}", "set it, then start again")
    return password
