"""The suite's two parameters: the engine, and the way in."""

from typing import NamedTuple

import pytest

HTTP1 = ("auto", "mitmproxy")
ENGINES = (*HTTP1, "http2")  # the last is `auto`, with a client that offers HTTP/2 alone
PROXIED = ("connect", "absolute", "socks")  # those of `exeat serve`, which can reload
TUNNELLED = ("connect", "socks", "captured")  # those that name a target before any request
WAYS = (*PROXIED, "captured")


class Door(NamedTuple):
    engine: str
    way: str

    @property
    def http2(self):
        return self.engine == "http2"

    @property
    def options(self):
        return "--engine", "auto" if self.http2 else self.engine

    def __str__(self):
        return f"{self.engine}-{self.way}"


def each_door(engines=ENGINES, ways=WAYS):
    every = (Door(engine, way) for engine in engines for way in ways)
    return [door for door in every if door != ("http2", "absolute")]


def doors(engines=ENGINES, ways=WAYS):
    """Marks a test that applies to only some doors. Unmarked, it runs through all."""
    return pytest.mark.parametrize("door", each_door(engines, ways), ids=str)


each_engine = doors(ways=["connect"])
