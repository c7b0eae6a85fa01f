"""A broker's office, over HTTP."""

from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker import keyfiles
from broker.approvals import Case
from broker.keys import local_key
from broker.revocations import Revocation
from exeat.home import state_home
from exeat.office import terms
from exeat.office.client import BrokerClient, segment
from policies.errors import Code, ExeatError, Refusal

SLOW = 120  # seconds, for what waits on Vault or reads the log


class RemoteOffice:
    def __init__(self, client: BrokerClient) -> None:
        self._client = client
        self.place = client.url

    @cached_property
    def project(self) -> str:
        return self._client.get("/v1/me", terms.Me).project

    def accounts(self, project: str | None) -> list[terms.Standing]:
        return self._client.get("/v1/accounts", list[terms.Standing], {"project": project})

    def top_up(self, order: terms.TopUp) -> terms.ToppedUp:
        return self._client.post("/v1/top-ups", terms.ToppedUp, order)

    def cases(self, project: str | None) -> list[Case]:
        return self._client.get("/v1/approvals", list[Case], {"project": project})

    def case(self, case_id: str) -> Case:
        return self._client.get(f"/v1/approvals/{segment(case_id)}", terms.Shown).case

    def approve(self, case_id: str, seconds: int = 0) -> Case:
        path = f"/v1/approvals/{segment(case_id)}/approve"
        return self._client.post(path, terms.Shown, terms.Yes(seconds)).case

    def deny(self, case_id: str, reason: str = "") -> Case:
        path = f"/v1/approvals/{segment(case_id)}/deny"
        return self._client.post(path, terms.Shown, terms.No(reason)).case

    def revocations(self, project: str | None) -> list[Revocation]:
        return self._client.get("/v1/revocations", list[Revocation], {"project": project})

    def revoke(self, target: terms.Target) -> terms.Outcome:
        return self._client.call(
            "POST", "/v1/revocations", terms.Outcome, body=target, timeout=SLOW
        )

    def restore(self, target: terms.Target) -> terms.Outcome:
        return self._client.post("/v1/revocations/undo", terms.Outcome, target)

    def acting(
        self, agent: str | None, task: str | None, chain: Path | None, key: Path | None
    ) -> tuple[terms.Acting, Ed25519PrivateKey | None]:
        if chain is None:
            if key is not None:
                raise ExeatError("--key is the key of a chain's holder", "add --chain FILE")
            return terms.Acting(agent=agent, task=task), None
        links = tuple(keyfiles.read_unverified_links(chain))
        private = keyfiles.read_private_key(key) if key else local_key(state_home(), "holder")
        tip = self._client.post("/v1/chains/tip", terms.Tip, terms.Acting(links=links, task=task))
        if tip.holder != keyfiles.public_text(private.public_key()):
            reason = f"the chain for {tip.path} was made for another key"
            raise Refusal(Code.CHAIN_INVALID, reason, "give its holder's private key with --key")
        if tip.task is None:
            return terms.Acting(links=links), private
        fresh = Ed25519PrivateKey.generate()
        task_link = tip.task.signed(private, links[-1], fresh.public_key())
        return terms.Acting(links=links, task_link=task_link), fresh

    def chains(self, acting: terms.Acting) -> list[terms.Row]:
        return self._client.post("/v1/chains/show", list[terms.Row], acting)

    def check(self, inquiry: terms.Inquiry) -> terms.Verdict:
        return self._client.post("/v1/check", terms.Verdict, inquiry)

    def delegate(self, order: terms.Delegation) -> terms.Delegated:
        return self._client.post("/v1/delegations", terms.Delegated, order)

    def draft(self, order: terms.Delegation) -> terms.Draft:
        return self._client.post("/v1/delegations/draft", terms.Draft, order)

    def register(self, links: tuple[str, ...]) -> terms.Delegated:
        return self._client.post("/v1/delegations/signed", terms.Delegated, links)

    def try_secrets(self, trial: terms.SecretsTrial) -> terms.SecretsReport:
        path = "/v1/secrets/check"
        return self._client.call("POST", path, terms.SecretsReport, body=trial, timeout=SLOW)
