"""The order of things in a revocation, whichever store keeps the list."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from broker.approvals import RecordAct
from broker.chains import LOCAL_ISSUER
from broker.database import explained
from broker.revocations import Revocation
from broker.scope import Scope
from broker.stores.answering import Answering
from broker.stores.interface import EVERYTHING, REVOCATIONS, Events
from broker.stores.sql import is_storable
from policies.errors import ExeatError

MAX_LABEL = 1000  # bytes in an issuer, a project or a path


class Revoking(ABC):
    def __init__(
        self, approvals: Answering, events: Events, record: RecordAct, clock: Callable[[], float]
    ) -> None:
        self._approvals = approvals
        self._events = events
        self._record = record
        self._clock = clock

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def _read(self) -> tuple[str, list[Revocation]]: ...

    @abstractmethod
    def _add(self, new: Revocation) -> bool:
        """Durably. Returns False if it was there already."""

    @abstractmethod
    def _remove(self, old: Revocation) -> None: ...

    def current(self, scope: Scope = EVERYTHING) -> tuple[str, list[Revocation]]:
        version, listed = self._read()
        return version, [r for r in listed if scope.covers(r.issuer, r.project, r.agent)]

    def revoke(self, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
        return self._revoke(Revocation.of_path(issuer, project, path, self._clock(), by))

    def revoke_link(
        self, project: str, link: str, *, by: str, issuer: str = "", agent: str = ""
    ) -> bool:
        return self._revoke(Revocation.of_link(issuer, project, link, agent, self._clock(), by))

    def unrevoke(self, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
        for old in self._read()[1]:
            if (old.issuer, old.project, old.kind, old.subject) == (issuer, project, "path", path):
                self._approvals.end(issuer, project, path=path)  # or they would come back with it
                with explained(f"record that {path} is restored"):  # first: no access unrecorded
                    self._record("unrevoke", old.members() | {"by": by})
                self._remove(old)
                self._events.publish(REVOCATIONS, {})
                return True
        return False

    def _revoke(self, new: Revocation) -> bool:
        for label in (new.issuer, new.project, new.agent, new.by):
            if not is_storable(label) or len(label.encode()) > MAX_LABEL:
                raise ExeatError(f"{label[:80]!r} is not text of up to {MAX_LABEL} bytes")
        if not self._add(new):
            return False
        self._events.publish(REVOCATIONS, {})
        with suppress(ExeatError):  # they serve no revoked chain, and `unrevoke` insists on it
            self._approvals.end(new.issuer, new.project, **{new.kind: new.subject})
        # Afterwards, since a broken journal must not keep an agent running.
        with explained(f"record that {new.subject} is now revoked"):
            self._record("revoke", new.members())
        return True
