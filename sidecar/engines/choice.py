"""Which engine serves a connection."""

from typing import Literal

from sidecar.engines import Engine
from sidecar.engines.http1.engine import Http1Engine
from sidecar.entry import Entry
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

type EngineName = Literal["auto", "mitmproxy"]


class Engines:
    """One caller's engines, each started when first needed: mitmproxy is slow to import."""

    def __init__(self, gate: Gate, choice: EngineName) -> None:
        self._gate = gate
        self._choice = choice
        self._started: dict[bool, Engine] = {}

    def serve(self, stream: Stream, entry: Entry, http2: bool) -> None:
        mitmproxy = http2 or self._choice == "mitmproxy"
        if mitmproxy not in self._started:
            self._started[mitmproxy] = self._start(mitmproxy)
        self._started[mitmproxy].serve(stream, entry, http2)

    def tick(self) -> None:
        for engine in self._started.values():
            engine.tick()

    def reset(self) -> None:
        for engine in self._started.values():
            engine.reset()

    def _start(self, mitmproxy: bool) -> Engine:
        if mitmproxy:
            from sidecar.engines.mitm.engine import MitmproxyEngine

            return MitmproxyEngine(self._gate)
        return Http1Engine(self._gate)
