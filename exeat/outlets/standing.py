"""How each collector is doing, for `--status`, the API and the metrics."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from broker.search.log import Log
from broker.stores.interface import Papers
from exeat.config import Config
from exeat.outlets.backlog import lag
from exeat.outlets.places import Bookmark


@dataclass(frozen=True, slots=True)
class Standing:
    name: str
    format: str
    host: str  # the rest of a URL may hold a key
    waiting: int
    lag_seconds: float
    set_aside: int
    problem: str


def standings(config: Config, log: Log, papers: Papers) -> list[Standing]:
    found = []
    for name, collector in config.collectors.items():
        place = Bookmark(papers, config, name).read()
        waiting, seconds = lag(log, place)
        host, aside = urlsplit(collector.url).netloc, sum(place.aside.values())
        found.append(
            Standing(name, collector.format, host, waiting, round(seconds, 1), aside, place.problem)
        )
    return found
