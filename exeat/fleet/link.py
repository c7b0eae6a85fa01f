"""Which broker this machine joins: as its file says, or as its environment does."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from exeat.config import Config, load
from exeat.config.joining import BrokerLink
from exeat.config.model import DEFAULT_FILE
from policies.disk import authorization
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.remote.line import Line

_KEYS = {"url": "EXEAT_BROKER", "ca_file": "EXEAT_BROKER_CA", "strict": "EXEAT_STRICT"}


def own_config(path: Path | None = None) -> Config:
    """As `load`. With EXEAT_BROKER set, there need be no file."""
    url = os.environ.get("EXEAT_BROKER")
    if url and path is None and not os.path.lexists(DEFAULT_FILE):
        return with_environment(Config(project=""))
    return with_environment(load(path))


def with_environment(config: Config) -> Config:
    """The variables fill in what the file leaves out. They never send its token elsewhere."""
    given = {key: value for key, name in _KEYS.items() if (value := os.environ.get(name))}
    if not (config.broker or "url" in given):
        return config
    if file := os.environ.get("EXEAT_TOKEN_FILE"):
        given["token"] = f"file:{file}"
    elif os.environ.get("EXEAT_TOKEN"):
        given["token"] = "env:EXEAT_TOKEN"
    own = config.broker
    try:
        link = BrokerLink.model_validate({"url": own and own.url} | given)
    except ValidationError as error:
        first = error.errors()[0]
        why = first["msg"].removeprefix("Value error, ")
        raise ExeatError(f"{_KEYS.get(str(first['loc'][0]), 'EXEAT_TOKEN_FILE')}: {why}") from None
    if own and own.url.rstrip("/") != link.url.rstrip("/"):
        reason = f"EXEAT_BROKER is {link.url}, and {config.named} joins {own.url}"
        raise ExeatError(reason, "unset the variable, or correct the file")
    if own:
        link = link.model_copy(update={key: value for key, value in own if value})
    return replace(config, broker=link)


def line_to(config: Config) -> "Line":
    """The one for this process, through which any route can be called as the sidecar."""
    assert config.broker
    return _line(config.broker)


@cache
def _line(link: BrokerLink) -> "Line":
    from broker.remote.line import Line

    if link.token:  # read for each call, since the kubelet replaces a service account's
        return Line(link.url, lambda: _bare(authorization(link.token)), link.ca_file)

    from exeat.office import logins

    if not (login := logins.read_login(link.url.rstrip("/"))):
        raise ExeatError(
            f"there is no token with which to join {link.url}",
            "set broker.token, EXEAT_TOKEN_FILE or EXEAT_TOKEN; a launcher can `exeat login`",
        )
    return Line(link.url, lambda: logins.current_token(login.broker), link.ca_file or login.ca_file)


def _bare(header: dict[str, str]) -> str:
    return header["Authorization"].removeprefix("Bearer ")
