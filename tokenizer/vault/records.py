"""A file for each open lease, so that the next `exeat` can revoke what a crashed one left.

Its owner holds a lock on it, which the kernel lets go however the process ends.
"""

import fcntl
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from policies.errors import Refusal
from tokenizer.vault.client import Vault, connect

VERSION = 1
FOLDER = "vault-leases"


class LeaseRecord:
    """Raises `OSError`. It names the lease, and holds no credential."""

    def __init__(self, home: Path, vault: Vault, lease_id: str) -> None:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / FOLDER).mkdir(mode=0o700, exist_ok=True)
        self._path = home / FOLDER / f"{os.urandom(16).hex()}.json"
        draft = self._path.with_suffix(".new")
        self._file = draft.open("x")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            json.dump({"version": VERSION, "vault": _place(vault), "lease": lease_id}, self._file)
            self._file.flush()
            os.fsync(self._file.fileno())
            draft.rename(self._path)  # only now, so that no sweep finds it unlocked
        except OSError:
            draft.unlink(missing_ok=True)
            self._file.close()
            raise

    def remove(self) -> None:
        with suppress(OSError):  # a sweep will revoke it again, which does no harm
            self._path.unlink()
        self._file.close()

    def abandon(self) -> None:
        """Leave it to a sweep."""
        self._file.close()


def revoke(vault: Vault, lease_id: str) -> None:
    """With the id in the path, a Vault policy can confine this to one role's leases."""
    vault.call("PUT", f"sys/leases/revoke/{lease_id}", {"sync": True})


def sweep(home: Path, environ: Mapping[str, str]) -> list[str]:
    """Revoke each lease whose process is gone, and return warnings."""
    warnings = []
    for path in sorted((home / FOLDER).glob("*.json")):
        try:
            _sweep_one(path, environ)
        except (BlockingIOError, FileNotFoundError):
            continue  # its owner is alive, or another sweep came first
        except Refusal as refusal:
            warnings.append(f"a Vault lease from an earlier run is not yet revoked: {refusal}")
            if refusal.code.name.startswith("VAULT_"):
                break  # each of the rest would wait as long
        except _Newer:
            warnings.append(f"{path} was written by a newer exeat; upgrade to revoke its lease")
        except (OSError, ValueError, LookupError, TypeError):
            warnings.append(f"{path} can't be read as the record of a lease; remove it")
    return list(dict.fromkeys(warnings))


class _Newer(Exception):
    pass


def _sweep_one(path: Path, environ: Mapping[str, str]) -> None:
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record = json.load(file)
        if record["version"] > VERSION:
            raise _Newer
        # Another Vault would answer that an id it has never seen is revoked.
        if record["vault"] == _place(vault := connect(environ)):
            revoke(vault, record["lease"])
            path.unlink()


def _place(vault: Vault) -> dict[str, str]:
    transport = vault.transport
    return {"address": transport.address.rstrip("/"), "namespace": transport.namespace.strip("/")}
