"""The Rego in force at a broker: its own `policy:`, and what has been pushed."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from exeat.config import Config
from exeat.office.revisions import numbers_in_force, rules_of
from exeat.service.service import Service
from exeat.trust import guarded_disk, require_trusted
from policies.policy import Policy
from policies.published import Rules, policy_of
from policies.team import Team

log = logging.getLogger(__name__)


def in_force(service: Service) -> Rules:
    """From memory. It is the same object until something changes."""
    return service.part(Rulebook).rules


class Rulebook:
    """Every method blocks."""

    def __init__(self, service: Service) -> None:
        self._service, self._cache = service, service.home / "cache"
        self._changing, self._asking = threading.Lock(), threading.Lock()
        self._policy: tuple[Rules, Policy] | None = None
        self.adopt(service.config)

    def adopt(self, config: Config) -> None:
        """Raises, and changes nothing, unless its Rego loads."""
        home, papers = self._service.home, self._service.stores.papers
        disk = guarded_disk(home, require_trusted(config, home, config.named))
        own = Team(config.policy, self._cache, disk)
        for warning in own.warnings:
            log.warning("warning: %s", warning)
        with self._changing:
            numbers = numbers_in_force(papers)
            self.rules = rules_of(config, own, papers, numbers)
            self._config, self._own, self._numbers = config, own, numbers
            self._polled = time.monotonic()

    def follow_pushes(self) -> None:
        papers = self._service.stores.papers
        with self._changing:
            if (numbers := numbers_in_force(papers)) != self._numbers:
                self.rules = rules_of(self._config, self._own, papers, numbers)
                self._numbers = numbers

    def follow_urls(self) -> None:
        before, settings = self._own, self._config.policy
        due = time.monotonic() >= self._polled + settings.poll
        if not (due and any(source.bundle_url for source in settings.sources)):
            return
        own, self._polled = before.refreshed(), time.monotonic()
        for warning in own.warnings:
            if warning not in before.warnings:
                log.warning("warning: %s", warning)
        with self._changing:
            if self._own is not before:
                return  # a reload came meanwhile
            if (own.org, own.shadow) != (before.org, before.shadow):
                self.rules = rules_of(self._config, own, self._service.stores.papers, self._numbers)
            self._own = own

    @contextmanager
    def policy(self) -> Iterator[Policy]:
        """As a sidecar would have it. One thread at a time may ask it."""
        self.follow_pushes()
        with self._asking:
            rules = self.rules
            if not self._policy or self._policy[0] is not rules:
                self._policy = rules, policy_of(rules, self._config.policy, self._cache)
            yield self._policy[1]
