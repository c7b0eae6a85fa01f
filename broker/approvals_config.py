"""The `approvals:` section of `exeat.yaml`."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from policies.model import Model, Name, Seconds

MAX_TIMEOUT = 24 * 3600


def _web_address(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not re.fullmatch(r"[!-~]{1,2048}", url):
        raise ValueError("this is not a URL; write it like https://hooks.example.com/exeat")
    if "@" in parts.netloc:
        raise ValueError("the URL must not hold a login; sign the calls with secret: instead")
    return url


def _within_a_day(seconds: int) -> int:
    if seconds > MAX_TIMEOUT:
        raise ValueError("a request can be held for 24h at most")
    return seconds


def _url_alone(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class WebhookConfig(Model):
    model_config = ConfigDict(hide_input_in_errors=True)  # chat services put a token in the URL

    url: Annotated[str, AfterValidator(_web_address), Field(repr=False)]
    secret: Name | None = None
    """One of `secrets:`, with which each call is signed. It is never sent."""


class ApprovalsConfig(Model):
    timeout: Annotated[Seconds, AfterValidator(_within_a_day)] = 120
    """For which a request is held. Silence denies."""
    max_pending: Annotated[int, Field(ge=1, le=1000)] = 20
    """Requests that one sandbox may have held at once."""
    webhook: Annotated[WebhookConfig | None, BeforeValidator(_url_alone)] = None
