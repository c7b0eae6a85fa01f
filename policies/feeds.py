"""Signed bundles from one file or URL: each verified, none older than the last, and the last kept.

The bundle that was last put to use is saved whole, and verified again when read. So it serves both
as the fallback and as the mark against rollback, and retiring its key clears the mark.
"""

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policies.bundles import Bundle
from policies.config import Source
from policies.disk import Disk, authorization
from policies.errors import ExeatError
from policies.signing import public_key, verify
from policies.wasm import keep

type Start[T] = Callable[[Bundle], T]
"""Puts a bundle to use, or raises if it is no good."""


class Feed:
    def __init__(self, source: Source, cache: Path | None, disk: Disk) -> None:
        self._source = source
        self._keys = [public_key(disk.read(path), path) for path in source.bundle_keys]
        self._tls = disk.tls(source.bundle_ca_file) if source.bundle_url else None
        self._etags: dict[str, str] = {}  # by the bundle's digest
        place = (source.bundle_url or "").partition("?")[0] or repr(source.bundle_file)
        name = hashlib.sha256(place.encode()).hexdigest()
        self._kept = cache and cache / "bundles" / f"{name}.tar.gz"

    def accept[T](self, bundle: Bundle, start: Start[T], current: Bundle | None = None) -> T:
        verify(bundle, self._keys)
        if self._source.bundle_url and not bundle.serial:
            raise ExeatError(
                f"{bundle.origin} has no serial, so an old copy could pass for it",
                "make it with `exeat policy build`",
            )
        with self._turn():
            kept = self.last_good()
            for last in filter(None, (kept, current)):
                _refuse_rollback(bundle, last)
            started = start(bundle)
            if self._kept and not (kept and kept.digest == bundle.digest):
                keep(self._kept, bundle.pack())
        return started

    def poll[T](self, start: Start[T], current: Bundle | None) -> T | None:
        """What the URL has now, or None if that is still `current`."""
        from policies.download import download, shown

        if not (self._source.bundle_url and self._tls):
            return None
        url, headers = self._source.bundle_url, authorization(self._source.bundle_token)
        etag = self._etags.get(current.digest, "") if current else ""
        if not (fetched := download(url, self._tls, headers, etag)):
            return None
        bundle = Bundle.unpack(fetched.archive, shown(url))
        same = current and current.digest == bundle.digest
        started = None if same else self.accept(bundle, start, current)
        self._etags = {bundle.digest: fetched.etag}
        return started

    def last_good(self) -> Bundle | None:
        if self._kept:
            with suppress(OSError, ExeatError):
                bundle = Bundle.unpack(self._kept.read_bytes(), "the last good bundle")
                verify(bundle, self._keys)
                return bundle
        return None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Or of two processes, the one with the older bundle could be the last to save."""
        if not self._kept:
            yield
            return
        for folder in (self._kept.parent.parent, self._kept.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._kept.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _refuse_rollback(bundle: Bundle, last: Bundle) -> None:
    if last.serial and bundle.serial <= last.serial and bundle.digest != last.digest:
        raise ExeatError(
            f"{bundle.origin} has serial {bundle.serial}, and {last.serial} was already in use",
            "to go back, build the old Rego again",
        )
