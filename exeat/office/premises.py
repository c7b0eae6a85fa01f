"""A broker's stores, opened by a command on the broker's own machine."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path

from broker.search.log import Log, open_log
from broker.stores.opening import Stores, open_stores
from exeat.config import Config
from exeat.office.local import LocalOffice
from exeat.office.revisions import numbers_in_force, rules_of
from exeat.office.store_books import StoreBooks
from exeat.service.keys import agree, shared_keys
from exeat.service.principal import owner
from exeat.trust import guarded_disk, require_trusted
from policies.policy import Policy
from policies.published import policy_of
from policies.team import Team


@contextmanager
def own_stores(config: Config, home: Path) -> Iterator[Stores]:
    """Only with the fleet's keys: what other keys signed would look like tampering."""
    require_trusted(config, home, config.named)  # it says where passwords are sent
    with shared_keys(config, home, make=True) as keys, open_stores(config.stores, home) as stores:
        if changed := agree(keys, stores.papers):
            stores.archive.record("broker_keys", {"keys": changed})
        yield stores


@contextmanager
def own_office(config: Config, home: Path) -> Iterator[LocalOffice]:
    with own_stores(config, home) as stores, ExitStack() as stack:

        @cache
        def log() -> Log:
            return stack.enter_context(closing(open_log(stores.archive, home, stores.postgres)))

        def policy() -> nullcontext[Policy]:
            own = Team(config.policy, home / "cache", guarded_disk(home))
            rules = rules_of(config, own, stores.papers, numbers_in_force(stores.papers))
            return nullcontext(policy_of(rules, config.policy, home / "cache"))

        yield LocalOffice(StoreBooks(stores, log), home, config, owner(config), policy)
