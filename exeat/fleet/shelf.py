"""Rotated refresh tokens in the stores, where replicas take turns at them. They come encrypted."""

import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from broker.stores.interface import Papers
from policies.errors import Code, Refusal
from tokenizer.entry import DERIVE_SECONDS

KIND, TURNS = "refresh-token", "refresh-turn"
TURN_SECONDS = 3 * DERIVE_SECONDS  # after which a replica that has its turn is taken for dead
PAUSE = 0.05


class PaperShelf:
    def __init__(self, papers: Papers) -> None:
        self._papers = papers

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        papers, give_up = self._papers, time.monotonic() + DERIVE_SECONDS
        while not (
            turn := papers.put(TURNS, name, {}, expires=time.time() + TURN_SECONDS, if_version=0)
        ):
            if time.monotonic() > give_up:
                raise Refusal(Code.UPSTREAM_TIMEOUT, "another replica is still renewing its token")
            time.sleep(PAUSE)
        try:
            yield
        finally:
            with suppress(Refusal):  # it expires
                papers.delete(TURNS, name, if_version=turn.version)

    def read(self, name: str) -> bytes | None:
        paper = self._papers.get(KIND, name)
        return base64.b64decode(paper.body["sealed"]) if paper else None

    def write(self, name: str, data: bytes) -> None:
        self._papers.put(KIND, name, {"sealed": base64.b64encode(data).decode()})
