"""Making and rotating the keys that replicas share, and holding each replica to the fleet's."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from broker import keys
from broker.home import create_once, private_folder, sync
from broker.keyfiles import public_pem
from broker.shared_keys import CA, NAMES, SharedKeys
from broker.stores.interface import Papers
from exeat.config import Config
from policies.errors import ExeatError

_KIND, _ID = "fleet", "keys"


@contextmanager
def shared_keys(config: Config | None, home: Path, *, make: bool = False) -> Iterator[SharedKeys]:
    """Those in `service.keys`, which must be there; or else the state folder's."""
    if not (config and (folder := config.service.keys)):
        if make:
            make_missing(private_folder(home) / "keys")
        yield SharedKeys(home)
        return
    if not (folder / "journal.pem").exists():
        hint = "`exeat broker keys` makes them; give every replica the same"
        raise ExeatError(f"there are no keys in {folder}", hint)
    with keys.kept_in(home, folder):
        yield SharedKeys(home)


def make_missing(folder: Path) -> list[str]:
    missing = [name for name in NAMES if not (folder / f"{name}.pem").exists()]
    for name in missing:
        create_once(private_folder(folder) / f"{name}.pem", _new(name))
    return missing


def rotate(folder: Path, name: str) -> Path:
    """Returns the file that keeps the old one's public half trusted."""
    path = folder / f"{name}.pem"
    if name == CA:
        public = x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(Encoding.PEM)
    else:
        old = keys.read_key(folder, "issuer" if name == "issuer" else "journal")
        public = public_pem(old.public_key()).encode()
    create_once(kept := folder / f"{name}-{hashlib.sha256(public).hexdigest()[:16]}.pub", public)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", delete_on_close=False) as draft:
        draft.write(_new(name))
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, path)
    sync(folder)
    return kept


def agree(shared: SharedKeys, papers: Papers, *, adopt: bool = False) -> dict[str, str]:
    """Raises unless these are the fleet's keys, or came from them by rotation.

    Returns the ids of those that it made the fleet's. With `adopt` it makes them so regardless.
    """
    mine = shared.fingerprints()
    present = {name: ids[0] for name, ids in mine.items()}
    while True:
        paper = papers.get(_KIND, _ID)
        fleets: dict[str, str] = paper.body["keys"] if paper else {}
        if fleets == present:
            return {}
        strange = [name for name in NAMES if name in fleets and fleets[name] not in mine[name]]
        if strange and not adopt:
            raise ExeatError(
                f"the fleet's {strange[0]} key is not the one in {shared.folder}",
                "give every replica the same keys, with service.keys; "
                "if the fleet's are lost, run `exeat broker keys --adopt`",
            )
        body, version = {"version": 1, "keys": present}, paper.version if paper else 0
        if papers.put(_KIND, _ID, body, if_version=version):
            return {name: key for name, key in present.items() if fleets.get(name) != key}


def _new(name: str) -> bytes:
    if name != CA:
        return keys.private_pem(Ed25519PrivateKey.generate())
    from sidecar.authority import Authority

    with tempfile.TemporaryDirectory() as folder:
        Authority.open(Path(folder))
        return next(Path(folder).iterdir()).read_bytes()
