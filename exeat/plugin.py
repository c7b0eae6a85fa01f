"""The public types with which another package adds a runtime. See docs/runtimes.md."""

from exeat.runtimes.base import (
    Command,
    Feature,
    Isolation,
    Limits,
    Mount,
    Runtime,
    Sandbox,
    SandboxSpec,
    SandboxWithSiblings,
)
from sidecar.listeners import Listeners

__all__ = [
    "Command",
    "Feature",
    "Isolation",
    "Limits",
    "Listeners",
    "Mount",
    "Runtime",
    "Sandbox",
    "SandboxSpec",
    "SandboxWithSiblings",
]
