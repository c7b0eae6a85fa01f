"""The `secrets:` part of the configuration.

No message here quotes what was written: the commonest mistake is to paste the secret itself.
"""

import math
import re
import string
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, ConfigDict, Field, ValidationInfo, model_validator

from policies.hosts import Endpoint, HostPattern
from policies.model import ONE_OR_MANY, Model, Seconds
from tokenizer.secret import MAX_SECRET

MIN_PLACEHOLDER_BITS = 64

ALPHABETS = {
    "digits": string.digits,
    "hex": string.digits + "abcdef",
    "upper-hex": string.digits + "ABCDEF",
    "lower": string.digits + string.ascii_lowercase,
    "upper": string.digits + string.ascii_uppercase,
    "alphanumeric": string.digits + string.ascii_letters,
    # Letters and digits are valid base64, and no client escapes them.
    "base64": string.digits + string.ascii_letters,
    "base64url": string.digits + string.ascii_letters,
}

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_HEADER = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")  # RFC 9110 section 5.6.2
_NOT_FOR_SECRETS = re.compile(
    r"host|connection|keep-alive|upgrade|te|trailer|expect|transfer-encoding|http2-settings"
    r"|content-(length|encoding)|accept-encoding|proxy-.*",
    re.IGNORECASE,
)


def _source(text: str, info: ValidationInfo) -> str:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    if kind not in ("env", "file", "vault") or not rest or not rest.isprintable():
        raise ValueError(
            "a source says where the secret is kept, and is never the secret itself; "
            "write env:NAME, file:PATH or vault:PATH#FIELD"
        )
    if kind == "env":
        _variable(rest)
    elif kind == "file":
        folder: Path = (info.context or {}).get("folder") or Path.cwd()
        try:
            rest = str((folder / Path(rest).expanduser()).absolute())
        except RuntimeError:
            raise ValueError("the path starts with ~ and the name of an unknown user") from None
    else:
        rest = "#".join(split_vault_source(rest))
    return f"{kind}:{rest}"


def split_vault_source(text: str) -> tuple[str, str]:
    """The path and the field of `PATH#FIELD`."""
    path, _, field = text.partition("#")
    path = path.strip("/")
    if not path or not field:
        raise ValueError("write a Vault source with its field, like vault:secret/github#token")
    # hvac collapses dot segments, so the path that was reviewed would not be the path read.
    if {"", ".", ".."} & set(path.split("/")) or re.search(r"[%?\\]", path):
        raise ValueError("a Vault path may hold no empty, . or .. segment, and no %, ? or \\")
    return path, field


def _variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text):
        raise ValueError("write the name of a variable, like GITHUB_TOKEN, with no $ or value")
    return text


def _host(text: str) -> str:
    if "/" in text:
        raise ValueError("a host is a name, not a URL; write it like api.github.com")
    try:
        pattern = HostPattern.parse(text)
    except ValueError:
        raise ValueError("write a host like api.github.com, *.example.com or wiki:8443") from None
    if pattern.host == "*":
        raise ValueError("* never carries a secret; name the hosts that may receive it")
    return str(pattern)


@lru_cache(maxsize=1024)
def _patterns(hosts: tuple[str, ...]) -> tuple[HostPattern, ...]:
    return tuple(map(HostPattern.parse, hosts))


def _header(text: str) -> str:
    if not _HEADER.fullmatch(text):
        raise ValueError("write the name of a header alone, like X-Api-Key")
    if _NOT_FOR_SECRETS.fullmatch(text):
        raise ValueError("this header routes or frames the request, so it can't carry a secret")
    return text


def _parameter(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9$._~\[\]-]{1,128}", text):
        raise ValueError("write the name of a query parameter alone, like api_key")
    return text


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._~-]{0,32}", text):
        raise ValueError("a prefix is a token's public start: up to 32 letters, digits and ._~-")
    return text


def _alphabet(text: str) -> str:
    if text not in ALPHABETS:
        raise ValueError(f"an alphabet is one of {', '.join(ALPHABETS)}")
    return text


class Shape(Model):
    """What a placeholder looks like. `length` counts the prefix."""

    model_config = ConfigDict(hide_input_in_errors=True)

    prefix: Annotated[str, AfterValidator(_prefix)] = ""
    length: Annotated[int, Field(le=MAX_SECRET)] = 40
    alphabet: Annotated[str, AfterValidator(_alphabet)] = "alphanumeric"

    @model_validator(mode="after")
    def _unguessable(self) -> Self:
        least = least_length(self.prefix, self.alphabet)
        if self.length < least:
            raise ValueError(f"so short a placeholder could be guessed; write length: {least}")
        return self


def least_length(prefix: str, alphabet: str) -> int:
    return len(prefix) + math.ceil(MIN_PLACEHOLDER_BITS / math.log2(len(ALPHABETS[alphabet])))


class SecretConfig(Model):
    """Where a secret comes from, and the only places that it may go."""

    model_config = ConfigDict(hide_input_in_errors=True)

    source: Annotated[str, AfterValidator(_source)]
    env: Annotated[str, AfterValidator(_variable)]
    hosts: Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], ONE_OR_MANY]
    headers: Annotated[tuple[Annotated[str, AfterValidator(_header)], ...], ONE_OR_MANY] = (
        "Authorization",
    )
    query: Annotated[tuple[Annotated[str, AfterValidator(_parameter)], ...], ONE_OR_MANY] = ()
    git: bool = False
    shape: Shape | None = None
    refresh: Seconds = 5

    @model_validator(mode="after")
    def _has_somewhere_to_go(self) -> Self:
        if not self.hosts:
            raise ValueError("a secret needs the hosts that may receive it")
        if not self.headers and not self.query:
            raise ValueError("a secret needs a place in the request; fill headers or query")
        if self.git and "authorization" not in map(str.lower, self.headers):
            raise ValueError("git sends its token in Authorization; add that to headers")
        return self

    @property
    def source_file(self) -> Path | None:
        kind, _, rest = self.source.partition(":")
        return Path(rest) if kind == "file" else None

    @property
    def source_variable(self) -> str | None:
        kind, _, rest = self.source.partition(":")
        return rest if kind == "env" else None

    @property
    def patterns(self) -> tuple[HostPattern, ...]:
        return _patterns(self.hosts)

    def is_bound_to(self, endpoint: Endpoint) -> bool:
        return any(
            pattern.matches(endpoint.host) and (pattern.port or 443) == endpoint.port
            for pattern in self.patterns
        )


def vault_token_file(environ: Mapping[str, str]) -> Path:
    """Where `vault login` leaves its token."""
    return Path(environ.get("HOME") or Path.home()) / ".vault-token"


def vault_files(environ: Mapping[str, str]) -> list[Path]:
    """The files that would let their reader into Vault, whether or not they exist yet."""
    # A client certificate's file often holds the key too.
    named = (environ.get(name) for name in ("VAULT_CLIENT_KEY", "VAULT_CLIENT_CERT"))
    return [vault_token_file(environ), *(Path(path).absolute() for path in named if path)]
