"""What a source and a kind are told of the world, and of whom they work for."""

import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from policies.grants import Grant
from tokenizer.material import Material

type Post = Callable[[str, Mapping[str, str], bytes], tuple[int, bytes]]
"""An https URL, headers and a body give a status and a body. Raises `Refusal`."""
type AsyncPost = Callable[[str, Mapping[str, str], bytes], Awaitable[tuple[int, bytes]]]


@dataclass(slots=True, eq=False)
class Holder:
    """One agent in one sandbox."""

    sandbox: str
    issuer: str
    project: str
    path: str
    assigned: str
    """As much of `path` as the issuer chose. The rest an agent may have picked for itself."""
    grants: tuple[Grant, ...]  # one for each link; replaced when the chain is
    secrets: frozenset[str]  # those that every link grants
    ended: bool = False
    links: tuple[str, ...] = field(default=(), repr=False)  # its chain, for a broker to check


class Shelf(Protocol):
    """Where the processes that share a refresh token keep its newest. Every method blocks."""

    def turn(self, name: str) -> AbstractContextManager[None]: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes) -> None: ...


@dataclass(slots=True, eq=False)
class Surroundings:
    """The same for all of a store's secrets, until a reload changes `sections`."""

    environ: Mapping[str, str] = field(repr=False)
    home: Path | None = None  # the state folder
    sections: Mapping[str, Any] = field(default_factory=dict)  # `vault:` and `tokenizer:`
    shelf: Shelf | None = None  # in place of the state folder
    _shared: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False)

    def shared[T](self, make: "Callable[[Surroundings], T]") -> T:
        """The one `make(self)` that all sources use, such as a login. It must not block."""
        with self._lock:
            if make not in self._shared:
                self._shared[make] = make(self)
            made: T = self._shared[make]
            return made


@dataclass(frozen=True, slots=True, repr=False)
class Context:
    surroundings: Surroundings
    post: Post
    """Calls a token endpoint as `upstream:` says. It blocks."""
    holder: Holder | None = None
    """None for a value that all share. Else as the first in its scope was."""
    previous: Material | None = None
    """What `derive` last made of the same material."""
