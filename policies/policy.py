"""The whole policy: the built-in Rego, then the team's, behind one bounded cache."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Self

from policies.builtin import WASM, Builtin
from policies.config import PolicyConfig
from policies.disk import Disk
from policies.org import Asker
from policies.questions import Decision, Question, Subject
from policies.reads import Reads
from policies.revisions import revision_of

if TYPE_CHECKING:
    from policies.team import Team

MAX_CACHED = 8192
MAX_CACHED_PATH = 512  # so the count bounds the memory too

_keys = count()  # a refreshed policy shares its `Builtin`, which knows chains by these


class Policy:
    def __init__(self, config: PolicyConfig, builtin: Builtin, team: "Team | None") -> None:
        org = team.org if team else None
        bundle = org.bundle if org else None
        self.config = config
        self.revision = "opa-server" if org and not bundle else revision_of(bundle)
        """Names the Rego and its data. Grants are named by the chain."""
        self.reads = org.reads if org else Reads()
        """What the team's Rego reads."""
        self.changes_alone = bool(org and not org.cacheable)
        """Whether one question may get another answer later."""
        self.warnings = team.warnings if team else []
        self._builtin = builtin
        self._team = team
        self._cache: dict[tuple[int, Question], Decision] = {}

    @classmethod
    def load(
        cls, config: PolicyConfig, cache: Path | None = None, disk: Disk | None = None
    ) -> Self:
        """`cache` is a private folder for compiled code and the last good bundle."""
        team = None
        if config.given or config.opa_url or config.shadow:
            from policies.team import Team

            team = Team(config, cache, disk or Disk())
        return cls(config, Builtin(WASM.read_bytes(), cache, config.timeout), team)

    def refreshed(self) -> tuple["Policy", list[str]]:
        """Ask the bundle URLs, blocking. Returns a new policy or this one, and what went wrong."""
        if not (before := self._team):
            return self, []
        team = before.refreshed()
        same = (team.org, team.shadow) == (before.org, before.shadow)
        return self if same else Policy(self.config, self._builtin, team), team.warnings

    def judge(self, subject: Subject) -> "Judge":
        return Judge(self, subject)


class Judge:
    """The policy, for one subject. No decision is shared between two judges."""

    __slots__ = ("_asker", "_key", "_policy", "subject")

    def __init__(self, policy: Policy, subject: Subject) -> None:
        self._policy = policy
        self._key = next(_keys)
        self._asker = Asker(subject)
        self.subject = subject

    def cached(self, question: Question) -> Decision | None:
        return self._policy._cache.get((self._key, question))

    def chain_allows(self, question: Question) -> bool:
        """The chain's word alone, without the team's Rego. For display, and never to let out."""
        return self._policy._builtin.decide(self._key, self.subject, question).allow

    async def decide(self, question: Question, now: float | None = None) -> Decision:
        """Raises a 503 `Refusal` when the policy can't answer.

        `now`, in Unix seconds, is the time that embedded Rego is told in place of the clock's.
        """
        policy, key = self._policy, self._key
        if team := policy._team:
            decision, lasting = await team.decide(policy._builtin, key, self._asker, question, now)
        else:
            decision, lasting = policy._builtin.decide(key, self.subject, question), True
        small = question.git is None and question.intent is None
        if lasting and small and sum(map(len, question.paths)) <= MAX_CACHED_PATH:
            if len(policy._cache) >= MAX_CACHED:
                policy._cache.clear()  # cheaper than tracking use, and a miss is only microseconds
            policy._cache[key, question] = decision
        return decision
