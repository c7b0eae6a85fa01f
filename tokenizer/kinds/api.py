"""All that a package needs to add a kind. `exeat` exports these names."""

from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig
from tokenizer.context import Context
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.secret import Secret

__all__ = ["Code", "Context", "CredentialKind", "Draft", "Material", "Refusal", "Secret"]

CredentialKind = SecretConfig
