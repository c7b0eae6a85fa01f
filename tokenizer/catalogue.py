"""The kinds of credential and of source, by name. Each is imported when a secret first names it."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizer.sources import Source

ENTRY_POINTS = "exeat.credential_kinds"

KINDS = {
    "token": "tokenizer.config:SecretConfig",
    "aws": "tokenizer.kinds.aws:Aws",
    "hmac": "tokenizer.kinds.hmac:Hmac",
    "client-certificate": "tokenizer.kinds.client_certificate:ClientCertificate",
    "oauth2": "tokenizer.kinds.oauth2:OAuth2",
    "google": "tokenizer.kinds.google:Google",
    "github-app": "tokenizer.kinds.github_app:GitHubApp",
    "postgres": "tokenizer.kinds.postgres:Postgres",
}
SOURCES = {
    "env": "tokenizer.sources:VariableSource",
    "file": "tokenizer.sources:FileSource",
    "vault": "tokenizer.vault.sources:KeyValueSource",
    "vault-lease": "tokenizer.vault.sources:LeaseSource",
    "sealed": "tokenizer.sealed_source:SealedSource",
}
AT_BROKER = "broker"  # the source of every secret, as a joined sidecar sees it. No file may name it


@cache
def kind_named(name: str) -> Any:
    """A package can add a kind, and can never replace one of ours. Raises `ValueError`."""
    if name in KINDS:
        return resolve_name(KINDS[name])

    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    found = {point.value: point for point in installed if point.name == name}
    if not found:
        raise ValueError(f"a kind is one of {', '.join([*KINDS, *sorted(installed.names)])}")
    if len(found) > 1:
        raise ValueError(f"the kind {name} is installed twice: {' and '.join(sorted(found))}")
    try:
        return found.popitem()[1].load()
    except Exception as error:
        raise ValueError(f"the kind {name} can't be loaded: {error!r}") from None


@cache
def source_named(scheme: str) -> "type[Source]":
    path = "tokenizer.sources:BrokerSource" if scheme == AT_BROKER else SOURCES[scheme]
    source: type[Source] = resolve_name(path)
    return source
