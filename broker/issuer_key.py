"""The key that signs this machine's chains: in the state folder, or in Vault Transit."""

import os
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker.keys import Signer, local_key, public_keys
from policies.errors import ExeatError

if TYPE_CHECKING:
    from tokenizer.vault.client import Vault
    from tokenizer.vault.transit import TransitKey

VARIABLE = "EXEAT_ISSUER_KEY"

_IN_TRANSIT = re.compile(r"vault:((?:\w[\w.-]*/)+)(\w[\w.-]*)", re.ASCII)


def issuer_signer(home: Path) -> Signer:
    return key.newest() if (key := _in_transit()) else local_key(home, "issuer")


def issuer_public_keys(home: Path) -> list[Ed25519PublicKey]:
    """With a key in Transit, one left in the state folder is no longer trusted."""
    return key.public_keys() if (key := _in_transit()) else public_keys(home, "issuer")


def _in_transit() -> "TransitKey | None":
    if not (setting := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (match := _IN_TRANSIT.fullmatch(setting)):
        reason = f"{VARIABLE} does not name a key in Vault Transit"
        raise ExeatError(reason, "write vault:MOUNT/NAME, like vault:transit/exeat")
    from tokenizer.vault.client import connect

    return _transit_key(connect(os.environ), match[1].rstrip("/").removesuffix("/keys"), match[2])


@cache
def _transit_key(vault: "Vault", mount: str, name: str) -> "TransitKey":
    from tokenizer.vault.transit import TransitKey

    return TransitKey(vault, mount, name)
