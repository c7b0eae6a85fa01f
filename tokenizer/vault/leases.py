"""Dynamic secrets: leased for one sandbox, renewed while it runs, and revoked when it ends."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from policies.errors import Refusal
from tokenizer.secret import unavailable
from tokenizer.vault.client import CHECK, RETRY, Vault
from tokenizer.vault.records import LeaseRecord, revoke
from tokenizer.vault.transport import Json, Rejected, member

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Lease:
    id: str
    fields: Json = field(repr=False)
    token: str = field(repr=False)  # Vault ends the lease when this expires
    ttl: float  # as first granted
    renew_at: float
    expires_at: float
    record: LeaseRecord


class Tenancy:
    """One sandbox's leases on one path: the one in use, and those that it replaced.

    A replaced lease is left to run out, since a request or a connection may still be using it.
    """

    def __init__(
        self, vault: Vault, path: str, home: Path, clock: Callable[[], float] = time.time
    ) -> None:
        self._vault = vault
        self._path = path
        self._home = home
        self._clock = clock
        self._leases: list[Lease] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="exeat-lease", daemon=True)

    def current(self) -> Lease:
        """It does not wait for a renewal, which holds the lock for as long as Vault takes."""
        for lease in self._leases[-1:]:
            if self._clock() < lease.expires_at and not self._closed.is_set():
                return lease
        with self._lock:
            if self._closed.is_set():
                raise unavailable("its lease has ended")
            if not self._leases or self._clock() >= self._leases[-1].expires_at:
                self._take()
            return self._leases[-1]

    def close(self) -> None:
        """Waits for a lease that is on its way, so that none is missed."""
        self._closed.set()
        with self._lock:
            while self._leases:
                self._end(self._leases.pop())

    def _take(self) -> None:
        now = self._clock()
        reply, token = self._vault.call_as("GET", self._path)
        if not (lease_id := reply.get("lease_id")):
            hint = "for a key-value engine, write vault:PATH#FIELD"
            raise unavailable("Vault gave no lease for its path", hint)
        try:
            record = LeaseRecord(self._home, self._vault, lease_id)
        except OSError as error:
            revoke(self._vault, lease_id)
            raise unavailable(f"its lease can't be recorded: {error.strerror}") from None
        ttl, fields = reply["lease_duration"], member(reply, "data")
        self._leases.append(Lease(lease_id, fields, token, ttl, now + ttl / 2, now + ttl, record))
        if self._keeper.ident is None:
            self._keeper.start()

    def _keep(self) -> None:
        failing, retry_at = False, 0.0
        while not self._closed.wait(CHECK):
            with self._lock:
                if self._closed.is_set() or self._clock() < retry_at:
                    continue
                try:
                    self._tend(self._leases[-1])
                    failing = False
                except Refusal as refusal:
                    if not failing:
                        log.warning("the lease on %s can't be renewed: %s", self._path, refusal)
                    failing = True
                    retry_at = self._clock() + min(RETRY, self._leases[-1].ttl / 8)

    def _tend(self, lease: Lease) -> None:
        now = self._clock()
        if lease.token != self._vault.token() or (now >= lease.renew_at and not self._renew(lease)):
            self._take()
        while self._leases[0] is not self._leases[-1] and now >= self._leases[0].expires_at:
            self._end(self._leases.pop(0))

    def _renew(self, lease: Lease) -> bool:
        """False once it can't have a whole period more."""
        now = self._clock()
        with suppress(Rejected):
            body = {"lease_id": lease.id, "increment": lease.ttl}
            ttl = self._vault.call("PUT", "sys/leases/renew", body)["lease_duration"]
            lease.expires_at = now + ttl
            if ttl >= lease.ttl:
                lease.renew_at = now + ttl / 2
                return True
        return False

    def _end(self, lease: Lease) -> None:
        try:
            revoke(self._vault, lease.id)
        except Refusal as refusal:
            lease.record.abandon()
            log.warning("a lease on %s is left for the next run: %s", self._path, refusal)
        else:
            lease.record.remove()
