"""All that a route's handler works with."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.shared_keys import SharedKeys
from exeat.config import Config
from exeat.service.app import ErrorPage, plain_page
from exeat.service.metrics import Metrics
from exeat.service.principal import Principal
from exeat.service.routing import Face

if TYPE_CHECKING:
    from broker.proof.archive import Archive
    from broker.stores.opening import Stores


@dataclass(eq=False)
class Service:
    config: Config
    """The last good one. A reload replaces it, so read it once in each request."""
    home: Path
    stores: "Stores"
    keys: SharedKeys
    face: Face = "broker"
    address: str = ""
    """The URL that it listens on."""
    url: str = ""
    """Where people reach it."""
    metrics: Metrics = field(default_factory=Metrics)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it is told to stop. A stream with no end of its own should end then."""
    on_reload: list[Callable[[], None]] = field(default_factory=list)
    """Called on the event loop, after `config` has changed."""
    error_page: ErrorPage = plain_page
    """Answers for a page that failed. The console puts its own here."""
    _parts: dict[object, Any] = field(default_factory=dict)
    _making: threading.RLock = field(default_factory=threading.RLock)

    @property
    def archive(self) -> "Archive":
        return self.stores.archive

    def part[T](self, make: Callable[["Service"], T]) -> T:
        """What `make` returned the first time: an area's own state. Close it in a `lifespan`."""
        if make not in self._parts:
            with self._making:
                if make not in self._parts:
                    self._parts[make] = make(self)
        made: T = self._parts[make]
        return made

    def record(self, who: Principal, act: str, members: Mapping[str, object]) -> None:
        """Blocks until an administrative act is in the log."""
        self.archive.record(act, {**members, "by": who.name})
