"""All that a team adds to the built-in policy: its Rego, where that runs, and a shadow of it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from policies.builtin import Builtin
from policies.bundles import Bundle
from policies.compiler import compile_rego
from policies.config import PolicyConfig, Source
from policies.disk import Disk, authorization
from policies.embedded import Embedded
from policies.errors import ExeatError, Refusal
from policies.org import Asker, OrgPolicy, org_input
from policies.questions import Decision, Question, Subject
from policies.revisions import revision_of
from policies.shadow import Shadow

if TYPE_CHECKING:
    from policies.feeds import Feed
    from policies.opa_server import ChainOnServer, Server


class Team:
    """Its policies never change once loaded: `refreshed` makes another."""

    def __init__(self, config: PolicyConfig, cache: Path | None, disk: Disk) -> None:
        self.org: OrgPolicy | None = None
        self.shadow: Shadow | None = None
        self.warnings: list[str] = []
        self._config, self._cache = config, cache
        self._feeds: dict[bool, Feed] = {}  # by whether it is the shadow's
        self._server: Server | None = None
        self._chain: ChainOnServer | None = None
        if config.opa_url:
            self._connect(disk)
        if config.given:
            self.org = self._load(config, self._enforcing, disk)
        if config.shadow:
            try:
                self.shadow = self._load(config.shadow, self._shadowing, disk)
            except Exception as error:  # never a reason to keep the enforced policy from loading
                self.warnings.append(f"the shadow policy is not running: {error}")

    def refreshed(self) -> Self:
        """With what the URLs now have. Whatever fails stays as it was, with a warning."""
        team = copy.copy(self)
        team.warnings = []
        if self.org:
            team.org = team._poll(False, team._enforcing, self.org.bundle) or self.org
        shadowing = self.shadow.org.bundle if self.shadow else None
        team.shadow = team._poll(True, team._shadowing, shadowing) or self.shadow
        return team

    async def decide(
        self, builtin: Builtin, key: int, asker: Asker, question: Question, now: float | None
    ) -> tuple[Decision, bool]:
        """The decision, and whether it may be kept."""
        if self._chain:
            decision = await self._chain.decide(asker, question)
        else:
            decision = builtin.decide(key, asker.subject, question)
        lasting = self._chain is None
        if not decision.allow:
            return decision, lasting
        trial = self.shadow.begin(decision, asker, question, now) if self.shadow else None
        if self.org:
            decision = await self.org.narrow(decision, asker, question, now)
            lasting &= self.org.cacheable
        if self.shadow:
            remark, holds = await self.shadow.remark(trial)
            decision = replace(decision, detail=(decision.detail or {}) | {"shadow": remark})
            lasting &= holds
        return decision, lasting

    def _load[T](self, source: Source, start: Callable[[Bundle], T], disk: Disk) -> T:
        file = source.bundle_file
        if file and len(source.rego) > 1:
            raise ExeatError("policy.rego mixes a bundle with other policy", "build them as one")
        if not source.bundle_keys:
            if file:
                return start(Bundle.unpack(disk.read(file), str(file)))
            return start(compile_rego(source.rego, self._cache, disk))

        from policies.feeds import Feed

        feed = Feed(source, self._cache, disk)
        if file:
            return feed.accept(Bundle.unpack(disk.read(file), str(file)), start)
        self._feeds[source is not self._config] = feed
        try:
            started = feed.poll(start, None)
        except ExeatError as error:
            if not (kept := feed.last_good()):
                raise
            self.warnings.append(_keeping(kept, error))
            return start(kept)
        assert started  # with no current bundle, any is new
        return started

    def _poll[T](
        self, shadow: bool, start: Callable[[Bundle], T], current: Bundle | None
    ) -> T | None:
        try:
            return self._feeds[shadow].poll(start, current) if shadow in self._feeds else None
        except Exception as error:  # whatever went wrong, the next bundle must still be fetched
            self.warnings.append(_keeping(current, error))
            return None

    def _shadowing(self, bundle: Bundle) -> Shadow:
        evaluator = Embedded(bundle, self._cache, self._config.timeout)
        return Shadow(OrgPolicy(evaluator, bundle), revision_of(bundle))

    def _enforcing(self, bundle: Bundle) -> OrgPolicy:
        if not self._server:
            return OrgPolicy(Embedded(bundle, self._cache, self._config.timeout), bundle)

        from policies.opa_server import BundleOnServer

        evaluator = BundleOnServer(self._server, bundle)
        self._try_server(evaluator.upload.send_if_absent)
        return OrgPolicy(evaluator, bundle)

    def _connect(self, disk: Disk) -> None:
        from policies.opa_server import ChainOnServer, Server, ServersOwn

        authorization(self._config.opa_token)  # so that a missing one shows now
        self._server = Server(self._config, disk)
        if self._config.given:
            self._chain = ChainOnServer(self._server)
            self._try_server(self._chain.upload.send_if_absent)
            return
        own = ServersOwn(self._server)
        self.org = OrgPolicy(own, None)
        trial = org_input(Subject(()), Question("https", "trial.invalid", 443), "GET", "/")
        self._try_server(lambda: own.ask([trial]))

    def _try_server(self, step: Callable[[], object]) -> None:
        """A server may start after its sidecar does, so one that isn't ready is only a warning."""
        from policies.opa_server import failure

        try:
            step()
        except (Refusal, OSError) as error:  # requests' errors are all OSErrors
            why = error if isinstance(error, Refusal) else failure(error)
            warning = f"requests are refused until this is mended: {why}"
            self.warnings += [warning] if warning not in self.warnings else []


def _keeping(bundle: Bundle | None, error: Exception) -> str:
    kept = f"keeping policy {revision_of(bundle)}" if bundle else "the shadow policy is not running"
    return f"{kept}: {error}"
