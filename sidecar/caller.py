"""Who is at the gate: an agent in a sandbox, and its present standing."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from broker.chains import Chain
from broker.interface import Allowance, Context, Recorder
from policies.errors import Code, Refusal
from policies.grants import AllowRule
from policies.hosts import Endpoint
from policies.policy import Judge
from sidecar.futility import Futility
from tokenizer.context import Holder
from tokenizer.placeholders import Placeholders

if TYPE_CHECKING:
    from sidecar.gate.exchange import Exchange

MAX_TALLIES = 100
MAX_RECENT = 20
MAX_LOOKUPS = 16  # of names, at once


@dataclass(frozen=True, slots=True)
class Standing:
    """All that follows from one chain under one policy. A reload or renewal replaces it whole."""

    chain: Chain
    context: Context
    judge: Judge
    allowance: Allowance
    recorder: Recorder
    expires_at: float  # the chain's, unless the caller was detached

    def rules_for(self, target: Endpoint) -> list[AllowRule]:
        """Each link's allow rules for this host and port."""
        return [
            rule
            for link in self.chain.links
            for rule in link.grant.allow
            if rule.applies_to(target)
        ]


@dataclass(slots=True)
class Tally:
    """Refusals with one code, method and destination. The text is that of the first."""

    code: Code
    method: str
    destination: str  # host:port, or empty when the request named none
    reason: str
    hint: str
    count: int = 0


def holder_of(chain: Chain, sandbox: str) -> Holder:
    grants = tuple(link.grant for link in chain.links)
    return Holder(
        sandbox, chain.issuer, chain.project, chain.path, chain.assigned, grants, chain.secrets
    )


class Caller:
    """One agent in one sandbox. It has a standing once a sidecar serves it."""

    standing: Standing

    def __init__(
        self, sandbox: str, chain: Chain, placeholders: Placeholders, launched_by: str, runtime: str
    ) -> None:
        self.sandbox = sandbox
        self.holder = placeholders.holder = placeholders.holder or holder_of(chain, sandbox)
        self.chain = chain
        self.placeholders = placeholders
        self.launched_by = launched_by
        self.runtime = runtime
        self.isolation = "none"
        self.profile = ""  # NAME@VERSION
        self.exchanges: set[Exchange] = set()
        self.lookups = asyncio.Semaphore(MAX_LOOKUPS)
        self.futility = Futility()
        self.refused = 0  # all refusals, including those that found `refusals` full
        self.recent: deque[Refusal] = deque(maxlen=MAX_RECENT)
        self._tallies: dict[tuple[Code, str, str, str], Tally] = {}

    @property
    def chain(self) -> Chain:
        return self._chain

    @chain.setter
    def chain(self, chain: Chain) -> None:
        self._chain = chain
        self.holder.grants = tuple(link.grant for link in chain.links)
        self.holder.assigned, self.holder.secrets = chain.assigned, chain.secrets
        self.holder.links = tuple(chain.tokens)
        self.holder.ended = False  # an expired chain may be renewed

    @property
    def refusals(self) -> list[Tally]:
        return list(self._tallies.values())

    def tally(self, refusal: Refusal, method: str, destination: str, about: str = "") -> None:
        """`about` keeps apart refusals that need different rules, such as two repositories'."""
        self.refused += 1
        self.recent.append(refusal)
        key = (refusal.code, method, destination, about)
        if key not in self._tallies and len(self._tallies) < MAX_TALLIES:
            self._tallies[key] = Tally(*key[:3], refusal.reason, refusal.hint)
        if key in self._tallies:
            self._tallies[key].count += 1
