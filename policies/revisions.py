"""The name under which a policy's decisions are recorded."""

import hashlib
from typing import TYPE_CHECKING

from policies.builtin import WASM

if TYPE_CHECKING:
    from policies.bundles import Bundle


def revision_of(bundle: "Bundle | None") -> str:
    """A hash of the built-in Rego and the team's, after the bundle's label if it has one."""
    digest = hashlib.sha256(WASM.read_bytes() + (bundle.digest.encode() if bundle else b""))
    return (f"{bundle.label}@" if bundle and bundle.label else "") + digest.hexdigest()[:16]
