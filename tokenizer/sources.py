"""Where secrets are kept. A source blocks, so the store calls it on a thread.

An agent reads these refusals, so they name no path, address or value.
"""

import codecs
import os
import re
import stat
from collections.abc import Hashable
from datetime import UTC, datetime
from pathlib import Path

from policies.errors import Refusal
from tokenizer.catalogue import source_named
from tokenizer.context import Context, Holder
from tokenizer.material import MAX_MATERIAL, Material
from tokenizer.secret import unavailable

LOCAL_TIMEOUT = 5.0  # seconds

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")


class Source:
    """One for each value. `locator` is what follows the scheme."""

    timeout = LOCAL_TIMEOUT
    leased = False
    """Whether it must be read, to renew it, even while nobody uses the value."""

    def __init__(self, locator: str, context: Context) -> None:
        """Runs on the loop, so it must not block."""
        self.locator = locator
        self.context = context

    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        """The locator as it is to be kept. Raises `ValueError`, which must not quote it."""
        return locator

    @classmethod
    def shown(cls, locator: str) -> str:
        """For the record and for messages."""
        return locator

    @classmethod
    def is_scoped(cls, locator: str) -> bool:
        return False

    @classmethod
    def scope(cls, locator: str, holder: Holder) -> Hashable:
        """Holders for which this is equal share a value."""
        return None

    def read(self) -> Material:
        """Called every `refresh`, or at half the lifetime if that is sooner. Raises `Refusal`."""
        raise NotImplementedError

    def close(self) -> None:
        """Called once, after the last `read`."""

    def too_slow(self) -> Refusal:
        """What to say when `read` outlasts `timeout`."""
        return unavailable(f"reading it took over {self.timeout:g} s")


def open_source(source: str, context: Context) -> Source:
    scheme, _, locator = source.partition(":")
    return source_named(scheme)(locator, context)


def scope_of(source: str, holder: Holder) -> Hashable:
    scheme, _, locator = source.partition(":")
    return source_named(scheme).scope(locator, holder)


def check_variable(text: str) -> str:
    if not _VARIABLE.fullmatch(text):
        raise ValueError("write the name of a variable, like GITHUB_TOKEN, with no $ or value")
    return text


class VariableSource(Source):
    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        return check_variable(locator)

    def read(self) -> Material:
        environ = self.context.surroundings.environ
        if self.locator not in environ:
            raise unavailable("the variable is not set", "export it before starting exeat")
        return Material(os.fsencode(environ[self.locator]))


class BrokerSource(Source):
    """All that is known of it here is whether each agent has its own value."""

    SHARED, SCOPED = "shared", "scoped"

    @classmethod
    def is_scoped(cls, locator: str) -> bool:
        return locator == cls.SCOPED

    def read(self) -> Material:
        raise unavailable("only the broker can read it")


class FileSource(Source):
    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        try:
            return str((folder / Path(locator).expanduser()).absolute())
        except RuntimeError:
            raise ValueError("the path starts with ~ and the name of an unknown user") from None

    def read(self) -> Material:
        path = self.locator
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            with open(path, "rb", opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise unavailable("it is not a regular file, so it can't be read again")
                content = file.read(MAX_MATERIAL + 1)
        except OSError as error:
            raise unavailable(f"the file can't be read: {error.strerror}") from None
        if len(content) > MAX_MATERIAL:
            raise unavailable(f"the file is longer than {MAX_MATERIAL} bytes")
        modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat(timespec="milliseconds")
        return Material(content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"), version=modified)
