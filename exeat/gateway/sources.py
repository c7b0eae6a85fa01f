"""Whom a gateway asks about credentials: this machine's papers, or the broker. It blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from broker.interface import Broker
from broker.remote.broker import RemoteBroker
from exeat.config import Config
from exeat.fleet.charter import explaining
from exeat.fleet.link import line_to
from exeat.gateway.local import local_registry
from exeat.gateway.registry import Registry
from exeat.gateway.terms import Admission, Charter, Proof, Roll, Standing

ROUTES = "/v1/sidecar/gateway"
LOCAL_PATIENCE = 5  # seconds, as for the list of revoked agents


class Source(Protocol):
    def charter(self) -> Charter: ...

    def admit(self, proof: Proof) -> Admission | None: ...

    def epoch(self) -> int: ...

    def standing(self, ids: list[str]) -> Standing: ...

    def patience(self, broker: Broker) -> float:
        """For how many seconds sandboxes are served while no revocation could be heard of."""


class _Local:
    def __init__(self, registry: Registry, url: str | None) -> None:
        self._registry, self._url = registry, url

    def charter(self) -> Charter:
        return Charter(ca=self._registry.ca().decode(), url=self._url)

    def admit(self, proof: Proof) -> Admission | None:
        return self._registry.admit(proof)

    def epoch(self) -> int:
        return self._registry.epoch()

    def standing(self, ids: list[str]) -> Standing:
        return self._registry.standing(ids)

    def patience(self, broker: Broker) -> float:
        return LOCAL_PATIENCE


class _Remote:
    def __init__(self, config: Config) -> None:
        self._line = line_to(config)

    def charter(self) -> Charter:
        with explaining(self._line):
            return self._line.call("POST", f"{ROUTES}/charter", Charter)

    def admit(self, proof: Proof) -> Admission | None:
        found = self._line.call("POST", f"{ROUTES}/admissions", list[Admission], proof)
        return found[0] if found else None

    def epoch(self) -> int:
        return self._line.call("GET", f"{ROUTES}/epoch", int)

    def standing(self, ids: list[str]) -> Standing:
        return self._line.call("POST", f"{ROUTES}/standing", Standing, Roll(ids=ids))

    def patience(self, broker: Broker) -> float:
        assert isinstance(broker, RemoteBroker)
        return broker.contact.terms.offline


@contextmanager
def source_for(config: Config) -> Iterator[Source]:
    if config.broker:
        yield _Remote(config)
        return
    with local_registry() as registry:
        yield _Local(registry, config.gateway.url)
