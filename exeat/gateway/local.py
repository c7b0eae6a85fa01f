"""The credentials of a machine that has no broker service."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from broker.shared_keys import CA, SharedKeys
from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from exeat.gateway.registry import Registry
from exeat.home import state_home
from sidecar.authority import Authority


@contextmanager
def local_registry() -> Iterator[Registry]:
    home = state_home()
    # The embedded stores, whatever `stores:` says: a sidecar with no broker charges those too.
    with closing(open_stores(StoresConfig(), home)) as stores:
        keys = SharedKeys(home)
        if not (keys.folder / f"{CA}.pem").exists():
            Authority.open(keys.folder, name=f"{CA}.pem")
        yield Registry(stores, home, lambda: keys.gateway_ca)
