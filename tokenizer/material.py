"""What a source has read, or what a kind has made of that."""

import dataclasses
import json
from collections.abc import Mapping

from tokenizer.secret import unavailable

MAX_MATERIAL = 64 * 1024  # a chain of certificates, with its key


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Material:
    """Two are equal if they hold the same values, however long each has to live."""

    value: bytes = b""
    """From a kind: what takes the placeholder's place."""
    fields: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    version: str = dataclasses.field(default="", compare=False)
    lifetime: float | None = dataclasses.field(default=None, compare=False)
    """Seconds from when the work of getting it began."""
    hosts: tuple[str, ...] | None = None
    """From a source: the only hosts that may receive it, whatever the configuration says."""
    hidden: tuple[bytes, ...] = ()
    """More to scrub from replies."""

    def field(self, name: str, default: bytes | None = None) -> bytes:
        """One of the source's fields or, if it has only a value, a member of that JSON object."""
        found = (self.fields or _members(self.value)).get(name, default)
        if found is None:
            raise unavailable(f"its source has no field {name}")
        return found


def _members(text: bytes) -> dict[str, bytes]:
    try:
        members = json.loads(text).items()
        return {key: str(value).encode() for key, value in members if isinstance(value, str | int)}
    except (ValueError, AttributeError, RecursionError):
        raise unavailable(
            "its source holds one value, and this kind needs several",
            "store a JSON object, or name a Vault secret with no #field",
        ) from None
