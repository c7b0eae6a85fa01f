"""What a joined sidecar is told of a secret: where it may go, and never where it is kept."""

from typing import Any

from tokenizer.catalogue import AT_BROKER
from tokenizer.config import SecretConfig
from tokenizer.sources import BrokerSource


def describe(config: SecretConfig) -> dict[str, Any]:
    """A kind that only derives a token is told as a token: its own keys stay with the broker."""
    kind = type(config)
    plain = not (config.acts or config.ambient or config.login)
    plain &= kind.variables is SecretConfig.variables
    told = set(SecretConfig.model_fields) - {"kind"} if plain else None
    keys = config.model_dump(mode="json", include=told, exclude_none=True, by_alias=True)
    blank = [name for name in ("env", "path_prefix") if not keys[name]]
    locator = BrokerSource.SCOPED if config.is_scoped else BrokerSource.SHARED
    return {k: v for k, v in keys.items() if k not in blank} | {"source": f"{AT_BROKER}:{locator}"}
