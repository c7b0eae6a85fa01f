"""Engines move bytes between a client and an upstream. Every judgement is the gate's."""

from typing import Protocol

from sidecar.entry import Entry
from sidecar.stream import Stream


class Engine(Protocol):
    """Serves one caller, so that no upstream connection is shared between two."""

    def serve(self, stream: Stream, entry: Entry, http2: bool) -> None:
        """Take over a decrypted connection."""

    def tick(self) -> None:
        """Called each second."""

    def reset(self) -> None:
        """Reuse no upstream connection that is now open, and dial with the gate's new dialler."""
