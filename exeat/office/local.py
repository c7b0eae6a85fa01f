"""The office itself. What is slow to import is imported by the method that needs it."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.accounts import Account
from broker.approvals import Case, gone
from broker.minting import mint
from broker.revocations import Revocation
from exeat.config import Config
from exeat.config.access import Role
from exeat.identity import Identity
from exeat.office import chains, portraits, revoking, terms
from exeat.office import interface as may
from exeat.office.books import Books
from exeat.office.view import View
from exeat.service.errors import BadRequest, NotFound
from exeat.service.principal import Principal
from exeat.spelling import suggest
from exeat.trust import guarded_disk
from policies.budgets import METERS

if TYPE_CHECKING:
    from policies.policy import Policy

type InForce = Callable[[], AbstractContextManager[Policy]]


class LocalOffice:
    """Each method limits itself to the teams in which `who` has a role that allows it."""

    def __init__(
        self,
        books: Books,
        home: Path,
        config: Config | None,
        who: Principal,
        policy: InForce | None = None,
    ) -> None:
        """Without `policy`, that of `config` is loaded for each question."""
        self._books, self._home, self._config, self._who = books, home, config, who
        self._policy = policy or self._own_policy
        self.place = str(home)
        self.project = config.project if config else None

    def accounts(self, project: str | None) -> list[terms.Standing]:
        view = self._view().about(project)
        revoked = view.revocations().covering
        return [
            terms.Standing(**asdict(it), revoked=bool(revoked(it.project, it.agent, it.issuer)))
            for it in view.accounts()
        ]

    def top_up(self, order: terms.TopUp) -> terms.ToppedUp:
        if not order.amounts or order.amounts.keys() - set(METERS):
            raise BadRequest("give amounts by meter", f"the meters are {', '.join(METERS)}")
        view = self._view_of(order.project, *may.TOPS_UP)
        accounts = [each for each in view.accounts() if order.issuer in (None, each.issuer)]
        name = view.agents.get(order.agent, order.agent)
        account = _find(accounts, f"{name}/{order.task}" if order.task else name, view.project)
        self._books.top_up(account, order.amounts, view.by, order.reason)
        above = (each for each in accounts if account.agent.startswith(f"{each.agent}/"))
        return terms.ToppedUp(account, [each for each in above if each.issuer == account.issuer])

    def cases(self, project: str | None) -> list[Case]:
        cases = self._cases(self._view(*may.LISTS_CASES).about(project))
        return [replace(case, query="", body=b"") for case in cases]

    def case(self, case_id: str) -> Case:
        for case in self._cases(self._view(*may.ANSWERS)):
            if case.id == case_id.strip().lower():
                return case
        missing = gone(case_id)
        raise NotFound(missing.reason, missing.hint)

    def approve(self, case_id: str, seconds: int = 0) -> Case:
        return self._books.approve(self.case(case_id).id, self._who.name, seconds)

    def deny(self, case_id: str, reason: str = "") -> Case:
        return self._books.deny(self.case(case_id).id, self._who.name, reason)

    def revocations(self, project: str | None) -> list[Revocation]:
        covers = self._view().about(project).scope.covers
        return [it for it in self._books.revocations() if covers(it.issuer, it.project, it.agent)]

    def revoke(self, target: terms.Target) -> terms.Outcome:
        return revoking.revoke(self._view_of(target.project, *may.REVOKES), target)

    def restore(self, target: terms.Target) -> terms.Outcome:
        return revoking.restore(self._view_of(target.project, *may.RESTORES), target)

    def acting(
        self, agent: str | None, task: str | None, chain: Path | None, key: Path | None
    ) -> tuple[terms.Acting, Ed25519PrivateKey | None]:
        identity = Identity.of(self._whole, agent, task, chain, key)
        if chain is None:
            return terms.Acting(agent=identity.name, task=task), None
        held = identity.hold(self._whole, self._home)
        links = held.chain.tokens
        task_link = None if task is None else links.pop()
        return terms.Acting(links=tuple(links), task_link=task_link), held.key

    def tip(self, acting: terms.Acting) -> terms.Tip:
        return chains.tip(self._view(), self._whole, acting)

    def chains(self, acting: terms.Acting) -> list[terms.Row]:
        view, config, now = self._view(), self._whole, time.time()
        if acting == terms.Acting():
            found = [
                mint(self._home, config.project, config.agents, n, now=now) for n in view.agents
            ]
        else:
            found = [chains.chain_of(view, config, acting, now)]
        return portraits.rows_of(view, found, len(acting.links), now)

    def check(self, inquiry: terms.Inquiry) -> terms.Verdict:
        from exeat.office.checking import check

        return check(self._view(), self._whole, inquiry, self._policy)

    def delegate(self, order: terms.Delegation) -> terms.Delegated:
        return chains.delegate(self._view(*may.DELEGATES), self._whole, order)

    def draft(self, order: terms.Delegation) -> terms.Draft:
        return chains.draft(self._view(*may.DELEGATES), self._whole, order)

    def register(self, links: tuple[str, ...]) -> terms.Delegated:
        return chains.register(self._view(*may.DELEGATES), self._whole, links)

    def try_secrets(self, trial: terms.SecretsTrial) -> terms.SecretsReport:
        from exeat.office.secrets import try_secrets

        return try_secrets(self._view(*may.TRIES_SECRETS), self._whole, trial)

    @property
    def _whole(self) -> Config:
        if self._config is None:
            raise BadRequest("this needs a configuration", "name one with -c FILE")
        return self._config

    def _view(self, *roles: Role) -> View:
        return View(self._books, self._home, self._config, self._who.scope(*roles), self._who.name)

    def _view_of(self, project: str | None, *roles: Role) -> View:
        view = self._view(*roles)
        return view.about(project or view.project)

    def _cases(self, view: View) -> list[Case]:
        covers = view.scope.covers
        return [it for it in self._books.cases() if covers(it.issuer, it.project, it.agent)]

    def _own_policy(self) -> "AbstractContextManager[Policy]":
        from policies.policy import Policy

        cache, disk = self._home / "cache", guarded_disk(self._home)
        return nullcontext(Policy.load(self._whole.policy, cache, disk))


def _find(accounts: Sequence[Account], name: str, project: str) -> Account:
    matches = [each for each in accounts if each.agent == name]
    matches = matches or [each for each in accounts if each.agent.endswith(f"/{name}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f"{each.agent} of {each.issuer}" for each in matches[:5])
        raise BadRequest(f"{name} could be {choices}", "give the whole path, or --issuer")
    hint = "`exeat budget --all-projects` lists projects and agents; pass one with --project"
    if accounts:
        hint = suggest(name, [each.agent for each in accounts], "accounts")
    raise NotFound(f"the project {project} has no account {name!r}", hint)
