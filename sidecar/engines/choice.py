"""Which engine serves a connection."""

import asyncio
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Literal

from sidecar.engines import Engine
from sidecar.engines.http1.engine import Http1Engine
from sidecar.entry import Entry
from sidecar.gate.phases import Gate
from sidecar.stream import Stream

type EngineName = Literal["auto", "mitmproxy"]

_MITMPROXY = "sidecar.engines.mitm.engine"


class Engines:
    """One caller's engines, each started when first needed: mitmproxy is slow to import."""

    def __init__(self, gate: Gate, choice: EngineName) -> None:
        self._gate = gate
        self._choice = choice
        self._started: dict[bool, Engine] = {}

    def serve(self, stream: Stream, entry: Entry, http2: bool) -> None:
        mitmproxy = http2 or self._choice == "mitmproxy"
        if mitmproxy and mitmproxy not in self._started:
            # On a thread, so that other connections go on. The stream keeps what comes meanwhile.
            loading = asyncio.get_running_loop().run_in_executor(None, import_module, _MITMPROXY)
            loading.add_done_callback(partial(self._serve_once_loaded, stream, entry, http2))
        else:
            self._engine(mitmproxy).serve(stream, entry, http2)

    def tick(self) -> None:
        for engine in self._started.values():
            engine.tick()

    def reset(self) -> None:
        for engine in self._started.values():
            engine.reset()

    def _serve_once_loaded(
        self, stream: Stream, entry: Entry, http2: bool, loading: asyncio.Future[ModuleType]
    ) -> None:
        try:
            loading.result()
            self._engine(mitmproxy=True).serve(stream, entry, http2)
        except Exception as error:
            self._gate.refuse(entry, error)
            stream.abort()

    def _engine(self, mitmproxy: bool) -> Engine:
        if mitmproxy not in self._started:
            self._started[mitmproxy] = self._start(mitmproxy)
        return self._started[mitmproxy]

    def _start(self, mitmproxy: bool) -> Engine:
        if mitmproxy:
            from sidecar.engines.mitm.engine import MitmproxyEngine

            return MitmproxyEngine(self._gate)
        return Http1Engine(self._gate)
