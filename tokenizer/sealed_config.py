"""The `tokenizer:` part of the configuration."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict

from policies.model import Model
from tokenizer.config import SecretConfig, SourceText


def _one_for_all(source: str) -> str:
    if source.startswith(("sealed:", "vault-lease:")) or _secret(source).is_scoped:
        raise ValueError("the open key is the same for all: use env:NAME, file:PATH or vault:")
    return source


def _secret(source: str) -> SecretConfig:
    """With no host and no variable, so it can go nowhere."""
    return SecretConfig.model_construct(source=source, env="", hosts=())


class TokenizerConfig(Model):
    model_config = ConfigDict(hide_input_in_errors=True)

    open_key: Annotated[SourceText, AfterValidator(_one_for_all)]

    @property
    def secret(self) -> SecretConfig:
        return _secret(self.open_key)
