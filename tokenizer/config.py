"""The `secrets:` part of the configuration.

No message here quotes what was written: the commonest mistake is to paste the secret itself.
"""

import math
import re
import string
from collections.abc import Hashable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    model_validator,
)

from policies.hosts import Endpoint, HostPattern
from policies.model import ONE_OR_MANY, Model, Seconds
from tokenizer.catalogue import AT_BROKER, SOURCES, kind_named, source_named
from tokenizer.context import Context, Holder
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.presets import apply_preset
from tokenizer.secret import MAX_SECRET, Secret, unavailable
from tokenizer.sources import check_variable

MIN_PLACEHOLDER_BITS = 64
TOKEN_MARK = "{token}"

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

_HEADER = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")  # RFC 9110 section 5.6.2
_NOT_FOR_SECRETS = re.compile(
    r"host|connection|keep-alive|upgrade|te|trailer|expect|transfer-encoding|http2-settings"
    r"|content-(length|encoding)|accept-encoding|proxy-.*",
    re.IGNORECASE,
)


def _source(text: str, info: ValidationInfo) -> str:
    kind, _, rest = (part.strip() for part in text.partition(":"))
    if kind == AT_BROKER and (info.context or {}).get("described"):
        return text
    if kind not in SOURCES or not rest or not rest.isprintable():
        raise ValueError(
            "a source says where the secret is kept, and is never the secret itself; "
            "write env:NAME, file:PATH, vault:PATH#FIELD or what exeat seal prints"
        )
    folder: Path = (info.context or {}).get("folder") or Path.cwd()
    return f"{kind}:{source_named(kind).check(rest, folder)}"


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


def binds(hosts: tuple[str, ...], endpoint: Endpoint) -> bool:
    return any(
        pattern.matches(endpoint.host) and (pattern.port or 443) == endpoint.port
        for pattern in _patterns(hosts)
    )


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


def _path_prefix(text: str) -> str:
    if not re.fullmatch(r"/[A-Za-z0-9/._~:@-]{0,256}" + re.escape(TOKEN_MARK), text):
        raise ValueError("write the path up to the end of the token, like /bot{token}")
    return text


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._~-]{0,32}", text):
        raise ValueError("a prefix is a token's public start: up to 32 letters, digits and ._~-")
    return text


def _alphabet(text: str) -> str:
    if text not in ALPHABETS:
        raise ValueError(f"an alphabet is one of {', '.join(ALPHABETS)}")
    return text


SourceText = Annotated[str, AfterValidator(_source)]
Variable = Annotated[str, AfterValidator(check_variable)]
HeaderName = Annotated[str, AfterValidator(_header)]
HeaderNames = Annotated[tuple[HeaderName, ...], ONE_OR_MANY]
FieldNames = Annotated[tuple[Annotated[str, AfterValidator(_parameter)], ...], ONE_OR_MANY]
Hosts = Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], ONE_OR_MANY]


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
    """Where a secret comes from, and the only places that it may go.

    As it stands, this is a static token. Every other kind of credential is a subclass, which adds
    its own keys as fields and overrides some of the methods under "What a kind may change".
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    ambient: ClassVar[bool] = False
    """It has no placeholder, and goes with every request that its agents make to its hosts."""
    login: ClassVar[bool] = False
    """Its placeholder is the password of a protocol other than HTTP."""
    public: ClassVar[tuple[str, ...]] = ()
    """The derived fields that are not scrubbed from replies."""

    kind: str = "token"
    preset: str | None = None  # applied, and taken out, before the other keys are read
    source: SourceText
    env: Variable
    hosts: Hosts
    headers: HeaderNames = ("Authorization",)
    query: FieldNames = ()
    form_fields: FieldNames = ()
    json_fields: FieldNames = ()
    path_prefix: Annotated[str, AfterValidator(_path_prefix)] = ""
    mints: FieldNames = ()
    git: bool = False
    shape: Shape | None = None
    refresh: Seconds = 5

    # What a kind may change.

    def variables(self, placeholder: str) -> dict[str, str]:
        """What the sandbox is given. The names must not depend on the placeholder."""
        return {self.env: placeholder} if self.env else {}

    def scope(self, holder: Holder) -> Hashable:
        """Holders for which this is equal share what `derive` makes."""
        return None

    def derive(self, material: Material, context: Context) -> Material:
        """The credential, from what the source holds. It may block, and raises `Refusal`.

        Called again when the source changes, and when half of the result's lifetime has passed.
        """
        if not material.value and material.fields:
            raise unavailable("its source has several fields", "name one, like #token")
        return Material(material.value)

    async def apply(self, secret: Secret, draft: Draft) -> None:
        """Sign or edit a request that is allowed and recorded. It must not block."""

    # The rest is the same for all.

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_kind(
        cls, keys: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> "SecretConfig":
        if cls is not SecretConfig or not isinstance(keys, dict):
            return handler(keys)
        keys = apply_preset(keys)
        kind = kind_named(str(keys.get("kind", "token")))
        if not (isinstance(kind, type) and issubclass(kind, SecretConfig)):
            raise ValueError("this kind is not a subclass of exeat.plugin.CredentialKind")
        return handler(keys) if kind is cls else kind.model_validate(keys, context=info.context)

    @model_validator(mode="after")
    def _has_somewhere_to_go(self) -> Self:
        if not self.hosts:
            raise ValueError("a secret needs the hosts that may receive it")
        places = self.headers or self.query or self.has_more_places
        if not (places or self.ambient or self.login):
            raise ValueError("a secret needs a place in the request; fill headers or query")
        if (self.ambient or self.login) and (self.query or self.has_more_places or self.mints):
            raise ValueError("this kind is never sent, so it has no place in a request")
        if self.git and "authorization" not in map(str.lower, self.headers):
            raise ValueError("git sends its token in Authorization; add that to headers")
        return self

    @property
    def has_more_places(self) -> bool:
        return bool(self.form_fields or self.json_fields or self.path_prefix)

    @property
    def acts(self) -> bool:
        return type(self).apply is not SecretConfig.apply

    @property
    def is_scoped(self) -> bool:
        scheme, _, locator = self.source.partition(":")
        return type(self).scope is not SecretConfig.scope or source_named(scheme).is_scoped(locator)

    @property
    def recipe(self) -> object:
        """All that its value depends on."""
        return (self.source, self.refresh) if type(self) is SecretConfig else self

    @property
    def shown_source(self) -> str:
        scheme, _, locator = self.source.partition(":")
        return f"{scheme}:{source_named(scheme).shown(locator)}"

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
        return binds(self.hosts, endpoint)
