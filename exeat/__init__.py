"""exeat: a deny-by-default sidecar proxy for AI agent sandboxes.

The names in `__all__`, and those in `exeat.plugin`, are the whole public Python API. Each is
imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeat.api import audit_rows, check, load_config
    from policies.errors import ExeatError

    __version__: str

__all__ = ["ExeatError", "__version__", "audit_rows", "check", "load_config"]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("exeat")
    if name in __all__:
        return getattr(
            import_module("policies.errors" if name == "ExeatError" else "exeat.api"), name
        )
    raise AttributeError(f"module 'exeat' has no attribute {name!r}")
