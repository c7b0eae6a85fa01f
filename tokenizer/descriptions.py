"""What a joined sidecar is told of a secret: where it may go, and never where it is kept."""

from typing import Any

from tokenizer.catalogue import AT_BROKER
from tokenizer.config import SecretConfig
from tokenizer.sources import BrokerSource


def is_plain(config: SecretConfig) -> bool:
    """A kind that only derives a token is told as a token: all else stays with the broker."""
    special = config.acts or config.ambient or config.login
    return not special and type(config).variables is SecretConfig.variables


def describe(config: SecretConfig) -> dict[str, Any]:
    told = set(SecretConfig.model_fields) - {"kind"} if is_plain(config) else None
    keys = config.model_dump(mode="json", include=told, exclude_none=True, by_alias=True)
    blank = [name for name in ("env", "path_prefix") if not keys[name]]
    locator = BrokerSource.SCOPED if config.is_scoped else BrokerSource.SHARED
    return {k: v for k, v in keys.items() if k not in blank} | {"source": f"{AT_BROKER}:{locator}"}
