"""The public types with which another package adds a runtime or a kind of credential."""

from exeat.runtimes.base import (
    Command,
    Feature,
    Isolation,
    LastingSandbox,
    Limits,
    Mount,
    Runtime,
    Sandbox,
    SandboxSpec,
    SandboxWithSiblings,
    resident_command,
)
from policies.errors import Code, Refusal
from sidecar.listeners import Listeners
from tokenizer.config import SecretConfig as CredentialKind
from tokenizer.context import Context
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.secret import Secret

__all__ = [
    "Code",
    "Command",
    "Context",
    "CredentialKind",
    "Draft",
    "Feature",
    "Isolation",
    "LastingSandbox",
    "Limits",
    "Listeners",
    "Material",
    "Mount",
    "Refusal",
    "Runtime",
    "Sandbox",
    "SandboxSpec",
    "SandboxWithSiblings",
    "Secret",
    "resident_command",
]
