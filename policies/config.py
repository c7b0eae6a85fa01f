"""The `policy` section of `exeat.yaml`."""

import ipaddress
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from policies.model import ONE_OR_MANY, ConfigPath, Model, Seconds


def _url(text: str) -> str:
    url = urlsplit(text := text.strip())
    if url.scheme not in ("https", "http") or not url.hostname or url.port == 0:
        raise ValueError("write a whole URL, like https://policy.example.com/…")
    if url.username is not None:
        raise ValueError("a URL may not hold a password; give a token in its own key")
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError("percent-encode the URL's spaces and special characters")
    if url.scheme == "http" and not _is_loopback(url.hostname):
        raise ValueError("plain http is for loopback only; use https")
    return text


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _token(text: Any) -> dict[str, str]:
    kind, _, place = str(text).partition(":")
    if kind not in ("env", "file") or not place:
        raise ValueError("say where the token is, as env:NAME or file:PATH")
    return {kind: place}


class Token(Model):
    """Where a bearer token is kept."""

    env: str | None = None
    file: ConfigPath | None = None


Url = Annotated[str, AfterValidator(_url)]
Paths = Annotated[tuple[ConfigPath, ...], ONE_OR_MANY]
TokenPlace = Annotated[Token, BeforeValidator(_token)]


class Source(Model):
    """Where a team's policy comes from."""

    rego: Paths = ()
    """Files and folders, or one built bundle."""
    bundle_url: Url | None = None
    bundle_keys: Paths = ()
    """Public keys. With any, only a bundle that one of them signed is loaded."""
    bundle_token: TokenPlace | None = None
    bundle_ca_file: ConfigPath | None = None

    @property
    def given(self) -> bool:
        return bool(self.rego or self.bundle_url)

    @property
    def bundle_file(self) -> Path | None:
        return next((path for path in self.rego if path.name.endswith((".tar.gz", ".tgz"))), None)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.bundle_url and self.rego:
            raise ValueError("give rego or bundle_url, not both")
        if self.bundle_url and not self.bundle_keys:
            raise ValueError(
                "bundle_url needs bundle_keys; `exeat policy build --new-key` makes one"
            )
        if self.bundle_keys and not (self.bundle_url or self.bundle_file):
            raise ValueError("bundle_keys needs bundle_url, or a built bundle in rego")
        if (self.bundle_token or self.bundle_ca_file) and not self.bundle_url:
            raise ValueError("bundle_token and bundle_ca_file need bundle_url")
        return self


def _paths_alone(value: Any) -> Any:
    return {"rego": value} if isinstance(value, str | list | tuple) else value


class PolicyConfig(Source):
    timeout: Annotated[Seconds, Field(le=60)] = 1
    """For one decision."""
    poll: Annotated[Seconds, Field(le=86400)] = 30
    """How often URLs are asked, and open streams judged again by a policy that can change alone."""
    opa_url: Url | None = None
    opa_token: TokenPlace | None = None
    opa_ca_file: ConfigPath | None = None
    shadow: Annotated[Source | None, BeforeValidator(_paths_alone)] = None

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self, self.shadow) if self.shadow else (self,)

    @property
    def paths(self) -> list[Path]:
        """Every file and folder that has a say in the policy."""
        paths = [self.opa_ca_file]
        for source in self.sources:
            paths += [*source.rego, *source.bundle_keys, source.bundle_ca_file]
        return [path for path in paths if path]

    @property
    def tokens(self) -> list[Token]:
        tokens = [self.opa_token, *(source.bundle_token for source in self.sources)]
        return [token for token in tokens if token]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.opa_token or self.opa_ca_file) and not self.opa_url:
            raise ValueError("opa_token and opa_ca_file need opa_url")
        if self.shadow and not self.shadow.given:
            raise ValueError("shadow needs rego or bundle_url")
        return self
