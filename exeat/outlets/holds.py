"""Pruning that waits for collectors."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from broker.proof.archive import Archive
from broker.proof.retention import Awaited, by_nobody
from broker.proof.shelf import Entry
from broker.search.log import Log, open_log
from broker.search.terms import Behind
from broker.stores.config import StoresConfig
from broker.stores.interface import Papers
from broker.stores.opening import open_stores
from exeat.config import Config
from exeat.outlets.backlog import awaits
from exeat.outlets.places import Bookmark, Place, stored_places

if TYPE_CHECKING:
    from broker.stores.postgres import Postgres

PATIENCE = 60  # seconds, for the index to catch up


@contextmanager
def collectors_hold(
    config: Config | None, home: Path, archive: Archive, postgres: "Postgres | None"
) -> Iterator[Awaited]:
    """Nothing is opened until a segment is old enough to go."""
    shared = not postgres and (home / "papers.db").exists()
    if not (shared or (config and config.collectors)):
        yield by_nobody
        return
    with ExitStack() as stack:

        @cache
        def places() -> dict[str, Place]:
            settings = config.stores if config and postgres else StoresConfig()
            with open_stores(settings, home) as stores:
                return _waited_for(config, stores.papers, shared)

        @cache
        def log() -> Log | None:
            opened = stack.enter_context(closing(open_log(archive, home, postgres)))
            try:
                opened.refresh(patience=PATIENCE)
            except Behind:
                return None
            return opened

        def awaited(entry: Entry) -> list[str]:
            return [
                key
                for key, place in places().items()
                if (index := log()) is None or awaits(index, place, entry)
            ]

        yield awaited


def _waited_for(config: Config | None, papers: Papers, shared: bool) -> dict[str, Place]:
    """The configuration's, whether or not they have begun; and other projects' that have."""
    places = stored_places(papers) if shared else {}
    if config is None:
        return places
    others = {key: it for key, it in places.items() if not key.startswith(f"{config.project}/")}
    own = (Bookmark(papers, config, name) for name in config.collectors)
    return others | {bookmark.key: bookmark.read() for bookmark in own}
