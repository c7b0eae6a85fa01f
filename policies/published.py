"""A fleet's Rego as its broker hands it out, and the policy that a sidecar makes of it.

There are up to three layers, and each can only narrow: the broker's own `policy:`, a revision
pushed for all teams, and one pushed for the team that owns the agent.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from policies.builtin import WASM, Builtin
from policies.bundles import Bundle
from policies.config import PolicyConfig, Source
from policies.disk import Disk
from policies.embedded import Embedded
from policies.errors import Code, Refusal
from policies.org import Asker, OrgPolicy
from policies.policy import Policy
from policies.questions import Decision, Question
from policies.team import Team

type Root = tuple[str, str]
"""An issuer and a path, with all below it. An empty path is all of that issuer's."""


class _Sendable(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Layer(_Sendable):
    number: int
    roots: tuple[Root, ...] | None
    """Whom it applies to. None is everybody."""
    archive: bytes

    def applies_to(self, root: Root) -> bool:
        return self.roots is None or any(_is_within(root, each) for each in self.roots)


class Rules(_Sendable):
    version: Literal[1] = 1
    revision: str
    """Names all of it, in each record."""
    own: bytes | None = None
    shadow: bytes | None = None
    layers: tuple[Layer, ...] = ()

    def within(self, roots: Collection[Root] | None) -> Self:
        """Without the layers that apply to none of these agents."""

        def needed(layer: Layer) -> bool:
            if roots is None or layer.roots is None:
                return True
            pairs = ((one, other) for one in roots for other in layer.roots or ())
            return any(_is_within(a, b) or _is_within(b, a) for a, b in pairs)

        return self.model_copy(update={"layers": tuple(filter(needed, self.layers))})


def policy_of(rules: Rules, config: PolicyConfig, cache: Path | None) -> Policy:
    """Blocks. Of `config` it takes all but where the Rego comes from."""
    sent = (Path("the broker"),)
    sources = dict(Source(rego=sent if rules.own else ()))
    shadow = Source(rego=sent) if rules.shadow else None
    config = config.model_copy(update=sources | {"shadow": shadow})
    plain = not (rules.own or rules.shadow or rules.layers or config.opa_url)
    team = None if plain else _Layered(rules, config, cache)
    policy = Policy(config, Builtin(WASM.read_bytes(), cache, config.timeout), team)
    if team and team.layers:
        policy.changes_alone |= any(org and not org.cacheable for _, org in team.layers)
    if rules.own or not config.opa_url:
        policy.revision = rules.revision
    return policy


class _Layered(Team):
    def __init__(self, rules: Rules, config: PolicyConfig, cache: Path | None) -> None:
        self._rules = rules
        super().__init__(config, cache, Disk())
        self.layers = [(layer, self._started(layer)) for layer in rules.layers]

    async def decide(
        self, builtin: Builtin, key: int, asker: Asker, question: Question, now: float | None
    ) -> tuple[Decision, bool]:
        decision, lasting = await super().decide(builtin, key, asker, question, now)
        agent = asker.subject.issuer, asker.subject.path()
        for layer, org in self.layers:
            if decision.allow and layer.applies_to(agent):
                if org is None:
                    raise Refusal(Code.POLICY_FAILED, f"revision {layer.number} did not load")
                decision = await org.narrow(decision, asker, question, now)
                lasting &= org.cacheable
        return replace(decision, asks=tuple(dict.fromkeys(decision.asks))), lasting

    def _load[T](self, source: Source, start: Callable[[Bundle], T], disk: Disk) -> T:
        archive = self._rules.own if source is self._config else self._rules.shadow
        return start(Bundle.unpack(archive or b"", "the broker's Rego"))

    def _started(self, layer: Layer) -> OrgPolicy | None:
        """One team's bundle that fails here stops that team's agents, and nobody else's."""
        try:
            bundle = Bundle.unpack(layer.archive, f"revision {layer.number}")
            return OrgPolicy(Embedded(bundle, self._cache, self._config.timeout), bundle)
        except Exception as error:  # its Wasm can make a host function raise anything
            self.warnings.append(f"agents under revision {layer.number} are refused: {error}")
            return None


def _is_within(inner: Root, outer: Root) -> bool:
    return inner[0] == outer[0] and (not outer[1] or f"{inner[1]}/".startswith(f"{outer[1]}/"))
