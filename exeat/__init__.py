"""exeat: a deny-by-default sidecar proxy for AI agent sandboxes.

The names in `__all__`, and those in `exeat.plugin`, are the whole public Python API. Each is
imported when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeat.api import audit_rows, check, load_config
    from exeat.sandboxes.client.awaited import AsyncSandbox
    from exeat.sandboxes.client.blocking import Sandbox
    from exeat.sandboxes.client.errors import CommandFailed, OverLimit
    from exeat.sandboxes.client.process import AsyncProcess, Process
    from exeat.sandboxes.client.remote import Remote
    from exeat.sandboxes.client.results import Result
    from exeat.sandboxes.terms import Attachment, FileInfo, Output, SandboxInfo, Snapshot
    from exeat.service.errors import Conflict, Forbidden, NotFound, Unauthenticated, Unavailable
    from policies.errors import ExeatError, Refusal

    __version__: str

__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "Attachment",
    "CommandFailed",
    "Conflict",
    "ExeatError",
    "FileInfo",
    "Forbidden",
    "NotFound",
    "Output",
    "OverLimit",
    "Process",
    "Refusal",
    "Remote",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "Unauthenticated",
    "Unavailable",
    "__version__",
    "audit_rows",
    "check",
    "load_config",
]

_MODULES = {
    "exeat.api": "audit_rows check load_config",
    "exeat.sandboxes.client.awaited": "AsyncSandbox",
    "exeat.sandboxes.client.blocking": "Sandbox",
    "exeat.sandboxes.client.errors": "CommandFailed OverLimit",
    "exeat.sandboxes.client.process": "AsyncProcess Process",
    "exeat.sandboxes.client.remote": "Remote",
    "exeat.sandboxes.client.results": "Result",
    "exeat.sandboxes.terms": "Attachment FileInfo Output SandboxInfo Snapshot",
    "exeat.service.errors": "Conflict Forbidden NotFound Unauthenticated Unavailable",
    "policies.errors": "ExeatError Refusal",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("exeat")
    for module, names in _MODULES.items():
        if name in names.split():
            found = globals()[name] = getattr(import_module(module), name)
            return found
    raise AttributeError(f"module 'exeat' has no attribute {name!r}")
