"""Which pod holds which gateway credential, so that revoking one shuts the pod out for good.

A relay would otherwise just ask for another. A credential that is gone before its time, and was not
given back, has been revoked. Every method blocks.
"""

from typing import TYPE_CHECKING

from exeat.config import Config
from exeat.gateway.registry import Registry
from exeat.gateway.terms import Issued, Order
from exeat.service.errors import Forbidden

if TYPE_CHECKING:
    from broker.stores.interface import Papers

HELD = "pod-credential"  # by POD_UID/CREDENTIAL_ID, for as long as the credential lasts
BARRED = "pod-barred"  # by POD_UID, for ever, since a pod's life has no limit
_BODY = {"v": 1}


class Tenancy:
    def __init__(self, registry: Registry, papers: "Papers") -> None:
        self._registry = registry
        self._papers = papers
        self._epoch: int | None = None

    def issue(self, pod: str, order: Order, config: Config, *, by: str) -> Issued:
        self._require_standing(pod)
        issued = self._registry.issue(order, config, by=by)
        credential = issued.credential
        self._papers.put(HELD, f"{pod}/{credential.id}", _BODY, expires=credential.expires_at)
        self._require_standing(pod)  # for a revocation that came meanwhile
        return issued

    def take_back(self, pod: str, password: str, *, by: str) -> None:
        found = self._registry.find(password)
        if found and self._papers.delete(HELD, f"{pod}/{found.id}"):
            self._registry.revoke(found.id, by=by)

    def follow_revocations(self) -> None:
        if (epoch := self._registry.epoch()) != self._epoch:
            for pod in self._revoked(""):
                self._bar(pod)
            self._epoch = epoch

    def _require_standing(self, pod: str) -> None:
        if self._papers.get(BARRED, pod) or self._revoked(f"{pod}/"):
            self._bar(pod)
            raise Forbidden("a credential of this pod's was revoked", "make a new pod")

    def _revoked(self, prefix: str) -> set[str]:
        """The pods that have lost one."""
        held = self._held(prefix)
        gone = self._registry.standing(held).gone
        # Read again, since it may have lapsed or been given back after the listing.
        return {held[id] for id in gone if self._papers.get(HELD, f"{held[id]}/{id}")}

    def _bar(self, pod: str) -> None:
        self._papers.put(BARRED, pod, _BODY, if_version=0)
        for id in self._held(f"{pod}/"):
            self._registry.revoke(id, by="broker")
            self._papers.delete(HELD, f"{pod}/{id}")

    def _held(self, prefix: str) -> dict[str, str]:
        """Each credential's pod."""
        names = (each.id.rpartition("/") for each in self._papers.list(HELD, prefix=prefix))
        return {id: pod for pod, _, id in names}
