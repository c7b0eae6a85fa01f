"""The whole policy: the built-in Rego, then the team's, behind one bounded cache."""

import hashlib
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Self

import orjson

from policies.builtin import WASM, Builtin
from policies.config import PolicyConfig
from policies.questions import Decision, Question, Subject
from policies.reads import Reads

if TYPE_CHECKING:
    from policies.org import OrgPolicy

MAX_CACHED = 8192
MAX_CACHED_PATH = 512  # so the count bounds the memory too


class Policy:
    def __init__(self, builtin: Builtin, org: "OrgPolicy | None", revision: str) -> None:
        self.revision = revision
        """Names the Rego and its data. Grants are named by the chain."""
        self.reads = org.reads if org else Reads()
        """What the team's Rego reads."""
        self._builtin = builtin
        self._org = org
        self._keys = count()
        self._cache: dict[tuple[int, Question], Decision] = {}

    @classmethod
    def load(cls, config: PolicyConfig, cache: Path | None = None) -> Self:
        """Compile the policy. `cache` is a private folder that keeps the result for next time."""
        wasm = WASM.read_bytes()
        revision = hashlib.sha256(wasm)
        org = None
        if config.rego:
            from policies.bundles import Bundle
            from policies.org import OrgPolicy

            bundle = Bundle.load(config.rego, cache)
            org = OrgPolicy(bundle, cache, config.timeout)
            revision.update(bundle.wasm + orjson.dumps(bundle.data))
        return cls(Builtin(wasm, cache, config.timeout), org, revision.hexdigest()[:16])

    def judge(self, subject: Subject) -> "Judge":
        return Judge(self, next(self._keys), subject)

    async def _decide(self, key: int, subject: Subject, question: Question) -> Decision:
        decision = self._builtin.decide(key, subject, question)
        small = question.git is None and question.intent is None
        cacheable = small and sum(map(len, question.paths)) <= MAX_CACHED_PATH
        if decision.allow and self._org:
            cacheable &= self._org.cacheable
            decision = await self._org.narrow(decision, subject, question)
        if cacheable:
            if len(self._cache) >= MAX_CACHED:
                self._cache.clear()  # cheaper than tracking use, and a miss is only microseconds
            self._cache[key, question] = decision
        return decision


class Judge:
    """The policy, for one subject. No decision is shared between two judges."""

    __slots__ = ("_key", "_policy", "subject")

    def __init__(self, policy: Policy, key: int, subject: Subject) -> None:
        self._policy = policy
        self._key = key
        self.subject = subject

    def cached(self, question: Question) -> Decision | None:
        return self._policy._cache.get((self._key, question))

    def chain_allows(self, question: Question) -> bool:
        """The chain's word alone, without the team's Rego. For display, and never to let out."""
        return self._policy._builtin.decide(self._key, self.subject, question).allow

    async def decide(self, question: Question) -> Decision:
        """Raises a 503 `Refusal` when the policy can't answer."""
        return await self._policy._decide(self._key, self.subject, question)
