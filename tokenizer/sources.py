"""Where secrets are kept. A source blocks, so the store calls it on a thread.

An agent reads these refusals, so they name no path, address or value.
"""

import codecs
import os
import stat
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig, split_vault_source
from tokenizer.secret import MAX_SECRET, unavailable

LOCAL_TIMEOUT = 5.0  # seconds


class Source(Protocol):
    timeout: float

    def read(self) -> tuple[bytes, str]:
        """The value, and its version if the source keeps one. Raises `Refusal`."""

    def too_slow(self) -> Refusal:
        """What to say when `read` outlasts `timeout`."""


def open_source(config: SecretConfig, environ: Mapping[str, str]) -> Source:
    if config.source_variable:
        return VariableSource(config.source_variable, environ)
    if config.source_file:
        return FileSource(config.source_file)

    from tokenizer.vault import VaultSource

    return VaultSource(*split_vault_source(config.source.removeprefix("vault:")), environ)


class _LocalSource:
    timeout = LOCAL_TIMEOUT

    def too_slow(self) -> Refusal:
        return Refusal(Code.SECRET_UNAVAILABLE, f"reading it took over {self.timeout:g} s")


class VariableSource(_LocalSource):
    def __init__(self, variable: str, environ: Mapping[str, str]) -> None:
        self._variable = variable
        self._environ = environ

    def read(self) -> tuple[bytes, str]:
        if self._variable not in self._environ:
            raise unavailable("the variable is not set", "export it before starting exeat")
        return os.fsencode(self._environ[self._variable]), ""


class FileSource(_LocalSource):
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> tuple[bytes, str]:
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            with open(self._path, "rb", opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise unavailable("it is not a regular file, so it can't be read again")
                content = file.read(2 * MAX_SECRET)
        except OSError as error:
            raise unavailable(f"the file can't be read: {error.strerror}") from None
        modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="milliseconds")
        return content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"), modified
