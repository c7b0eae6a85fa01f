"""`sealed:`, the source that holds its own value, encrypted."""

import hashlib
import re
import time
from pathlib import Path

from policies.errors import Refusal
from tokenizer.context import Context
from tokenizer.material import Material
from tokenizer.secret import unavailable
from tokenizer.sources import Source, open_source


class SealedSource(Source):
    def __init__(self, locator: str, context: Context) -> None:
        super().__init__(locator, context)
        section = context.surroundings.sections.get("tokenizer")
        self._key = open_source(section.open_key, context) if section else None
        if self._key:
            self.timeout = self._key.timeout

    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        if not re.fullmatch(r"v[0-9]{1,4}\.[A-Za-z0-9_-]{64,}", locator):
            raise ValueError("write the whole line that `exeat seal` prints")
        return locator

    @classmethod
    def shown(cls, locator: str) -> str:
        return hashlib.sha256(locator.encode()).hexdigest()[:16]

    def read(self) -> Material:
        from tokenizer.sealed import OpenKey, Sealed

        if self._key is None:
            raise unavailable("it is sealed, and there is no key", "set tokenizer.open_key")
        try:
            key = self._key.read().value
        except Refusal as fault:
            raise Refusal(fault.code, f"tokenizer.open_key: {fault.reason}", fault.hint) from None
        sealed = Sealed.open(self.locator, OpenKey(key))
        lifetime = sealed.lifetime(time.time())
        return Material(sealed.value, lifetime=lifetime, hosts=sealed.hosts, hidden=(key,))

    def too_slow(self) -> Refusal:
        return self._key.too_slow() if self._key else super().too_slow()
