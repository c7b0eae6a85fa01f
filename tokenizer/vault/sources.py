"""The schemes by which a secret names Vault as its source: `vault:` and `vault-lease:`."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from policies.errors import Refusal
from tokenizer.context import Context, Holder, Surroundings
from tokenizer.material import Material
from tokenizer.secret import unavailable
from tokenizer.sources import Source
from tokenizer.vault import paths
from tokenizer.vault.client import connect
from tokenizer.vault.leases import Tenancy
from tokenizer.vault.records import sweep
from tokenizer.vault.transport import Json, member

log = logging.getLogger(__name__)


class _VaultSource(Source):
    def __init__(self, locator: str, context: Context) -> None:
        super().__init__(locator, context)
        path, self._field = paths.split(locator)
        self._path = paths.fill(path, context.holder)
        self._vault = connect(context.surroundings.environ)
        self.timeout = self._vault.timeout

    @classmethod
    def check(cls, locator: str, folder: Path) -> str:
        return "#".join(filter(None, paths.split(locator)))

    def too_slow(self) -> Refusal:
        return self._vault.transport.too_slow()

    def _material(self, data: Json, version: str = "", lifetime: float | None = None) -> Material:
        if not self._field:
            fields = {k: str(v).encode() for k, v in data.items() if isinstance(v, str | int)}
            return Material(fields=fields, version=version, lifetime=lifetime)
        if self._field not in data:
            raise unavailable("Vault's secret has no such field", "the vault command lists them")
        if not isinstance(value := data[self._field], str):
            raise unavailable("the field in Vault is not a string")
        return Material(value.encode(), version=version, lifetime=lifetime)


class KeyValueSource(_VaultSource):
    """Version 1 or 2. The path is written as `vault kv get` takes it."""

    _location: tuple[str, bool] | None = None

    @classmethod
    def is_scoped(cls, locator: str) -> bool:
        return paths.has_blanks(locator)

    @classmethod
    def scope(cls, locator: str, holder: Holder) -> Hashable:
        return paths.fill(locator, holder)

    def read(self) -> Material:
        api_path, versioned = self._location or self._locate()
        self._location = None  # after a failure, look again: the mount may have been upgraded
        data, version = self._get(api_path), ""
        if versioned:
            data, version = data["data"], str(data["metadata"]["version"])
        self._location = api_path, versioned
        return self._material(data, version)

    def _locate(self) -> tuple[str, bool]:
        """Ask as the vault command does. Any token with a right below the mount is answered."""
        mount = self._get(f"sys/internal/ui/mounts/{self._path}")
        # Each read of a dynamic engine would mint a credential that nothing revokes.
        if mount["type"] not in ("kv", "generic"):
            raise unavailable(
                "its path is not in one of Vault's key-value engines",
                "for a dynamic secret, write vault-lease:PATH",
            )
        if (mount.get("options") or {}).get("version") != "2":
            return self._path, False
        namespace, prefix, rest = f"/{self._path}".partition(f"/{mount['path']}")
        if not rest:
            raise unavailable("its path names a mount in Vault, and no secret below it")
        return f"{namespace}{prefix}data/{rest}".lstrip("/"), True

    def _get(self, api_path: str) -> Json:
        return member(self._vault.call("GET", api_path), "data")


class LeaseSource(_VaultSource):
    """A dynamic secret. The path is written as `vault read` takes it."""

    leased = True

    def __init__(self, locator: str, context: Context) -> None:
        super().__init__(locator, context)
        holder = context.holder
        if holder is None:
            raise unavailable("a lease belongs to one agent, and no agent is named")
        self._tenancies = context.surroundings.shared(_Tenancies)
        self._key = holder.sandbox, holder.path, self._path
        self._tenancy = self._tenancies.join(self._key)

    @classmethod
    def is_scoped(cls, locator: str) -> bool:
        return True

    @classmethod
    def scope(cls, locator: str, holder: Holder) -> Hashable:
        return holder

    def read(self) -> Material:
        began = time.time()
        self._tenancies.sweep_once()
        lease = self._tenancy.current()
        return self._material(lease.fields, lifetime=lease.expires_at - began)

    def close(self) -> None:
        self._tenancies.leave(self._key)


class _Tenancies:
    """A user name and its password may be two secrets, and must come from one lease."""

    type Key = tuple[str, str, str]  # the sandbox, the agent and Vault's path

    def __init__(self, surroundings: Surroundings) -> None:
        if surroundings.home is None:
            raise unavailable("a lease needs a state folder to be recorded in")
        self._home = surroundings.home
        self._environ = surroundings.environ
        self._open: dict[_Tenancies.Key, Tenancy] = {}
        self._users: Counter[_Tenancies.Key] = Counter()
        self._lock = threading.Lock()
        self._swept = threading.Lock()  # taken once, and never given back

    def join(self, key: Key) -> Tenancy:
        with self._lock:
            if key not in self._open:
                self._open[key] = Tenancy(connect(self._environ), key[2], self._home)
            self._users[key] += 1
            return self._open[key]

    def leave(self, key: Key) -> None:
        with self._lock:
            self._users[key] -= 1
            if self._users[key]:
                return
            del self._users[key]
            tenancy = self._open.pop(key)
        tenancy.close()

    def sweep_once(self) -> None:
        if self._swept.acquire(blocking=False):
            for warning in sweep(self._home, self._environ):
                log.warning("%s", warning)
