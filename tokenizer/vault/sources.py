"""The schemes by which a secret names Vault as its source."""

import re
from pathlib import Path

from policies.errors import Refusal
from tokenizer.context import Context
from tokenizer.material import Material
from tokenizer.sources import Source
from tokenizer.vault.kv import VaultSource


def split_vault_source(text: str) -> tuple[str, str]:
    """The path and the field of `PATH#FIELD`."""
    path, _, field = text.partition("#")
    path = path.strip("/")
    if not path or not field:
        raise ValueError("write a Vault source with its field, like vault:secret/github#token")
    # hvac collapses dot segments, so the path that was reviewed would not be the path read.
    if {"", ".", ".."} & set(path.split("/")) or re.search(r"[%?\\]", path):
        raise ValueError("a Vault path may hold no empty, . or .. segment, and no %, ? or \\")
    return path, field


class KeyValueSource(Source):
    def __init__(self, locator: str, context: Context) -> None:
        self._secret = VaultSource(*split_vault_source(locator), context.surroundings.environ)
        self.timeout = self._secret.timeout

    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        return "#".join(split_vault_source(locator))

    def read(self) -> Material:
        value, version = self._secret.read()
        return Material(value, version=version)

    def too_slow(self) -> Refusal:
        return self._secret.too_slow()
