"""The one interface behind the commands and the console. Every method blocks."""

from pathlib import Path
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.approvals import Case
from broker.revocations import Revocation
from exeat.config.access import Role
from exeat.office import terms

# Who may do what, beside admins. Any role may look at its teams' agents, budgets and revocations.
TOPS_UP = (Role.ADMIN,)
REVOKES = (Role.LAUNCHER, Role.APPROVER)
RESTORES = (Role.ADMIN,)
LISTS_CASES = (Role.APPROVER, Role.AUDITOR)
ANSWERS = (Role.APPROVER,)
DELEGATES = (Role.LAUNCHER,)
TRIES_SECRETS = (Role.ADMIN,)


class Office(Protocol):
    """What lies outside the caller's teams is answered as if it did not exist."""

    @property
    def place(self) -> str:
        """A folder or a URL, for messages."""

    @property
    def project(self) -> str | None:
        """The configuration's, if there is one."""

    def accounts(self, project: str | None) -> list[terms.Standing]:
        """Of `project` or of all, each parent before its children."""

    def top_up(self, order: terms.TopUp) -> terms.ToppedUp: ...

    def cases(self, project: str | None) -> list[Case]:
        """Without their queries and bodies."""

    def case(self, case_id: str) -> Case: ...

    def approve(self, case_id: str, seconds: int = 0) -> Case: ...

    def deny(self, case_id: str, reason: str = "") -> Case: ...

    def revocations(self, project: str | None) -> list[Revocation]: ...

    def revoke(self, target: terms.Target) -> terms.Outcome: ...

    def restore(self, target: terms.Target) -> terms.Outcome: ...

    def acting(
        self, agent: str | None, task: str | None, chain: Path | None, key: Path | None
    ) -> tuple[terms.Acting, Ed25519PrivateKey | None]:
        """For a chain file, with the key that signs below it. That key is sent nowhere."""

    def chains(self, acting: terms.Acting) -> list[terms.Row]:
        """The rows of `exeat chain show`. With nobody named, of every configured agent."""

    def check(self, inquiry: terms.Inquiry) -> terms.Verdict: ...

    def delegate(self, order: terms.Delegation) -> terms.Delegated:
        """Sign a link below a configured agent."""

    def draft(self, order: terms.Delegation) -> terms.Draft:
        """The link that a chain's holder is to sign, and then to `register`."""

    def register(self, links: tuple[str, ...]) -> terms.Delegated: ...

    def try_secrets(self, trial: terms.SecretsTrial) -> terms.SecretsReport: ...
