"""The gateway's credentials, kept among the broker's papers. Every method blocks."""

import hmac
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.chains import LOCAL_ISSUER
from broker.minting import mint
from broker.scope import Scope
from exeat.config import Config
from exeat.environment import git_environment
from exeat.gateway.furnishing import choose_placeholders, variables_of
from exeat.gateway.passwords import Seal, digest
from exeat.gateway.terms import Admission, Credential, Issued, Order, Proof, Standing
from exeat.placement import require_floor
from policies.errors import ExeatError, Refusal
from policies.units import format_duration
from sidecar.authority import Authority

if TYPE_CHECKING:
    from broker.stores.opening import Stores

KIND = "credential"
VERSION = 1
_EPOCH = ("gateway", "revocations")  # written anew at each, so that gateways have one thing to poll
_ONE_BY_ONE = 50  # for more ids than this, a listing is cheaper


class Registry:
    def __init__(
        self,
        stores: "Stores",
        home: Path,
        ca: Callable[[], bytes],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`ca` reads the key and certificate of the gateways' CA."""
        self.ca = ca
        self._stores = stores
        self._home = home
        self._clock = clock

    def issue(self, order: Order, config: Config, *, by: str) -> Issued:
        now, agent = int(self._clock()), config.choose_agent(order.agent)
        chain = mint(self._home, config.project, config.agents, agent, order.task, now)
        try:
            require_floor(config, chain, order.isolation, "this sandbox")
        except Refusal as refusal:
            hint = "put it in a stronger sandbox, and say so with --isolation"
            raise Refusal(refusal.code, refusal.reason, hint) from None
        longest = config.gateway.max_ttl
        if (ttl := order.ttl or min(chain.expires_at - now, longest)) > longest:
            reason = f"a credential may last {format_duration(longest)} at most"
            raise ExeatError(reason, "ask for less, or raise gateway.max_ttl")

        placeholders, warnings = choose_placeholders(
            config, self._home, chain.secrets, order.placeholders
        )
        granted = {name: config.secrets[name] for name in placeholders}
        if minting := [name for name, secret in granted.items() if secret.mints]:
            warnings.append(f"{minting[0]} mints tokens, so it needs a gateway with one worker")
        ca, id = self.ca(), secrets.token_hex(8)
        seal = Seal(ca)
        credential = Credential(
            **order.model_dump(include={"agent", "task", "isolation", "runtime", "profile"}),
            id=id,
            project=config.project,
            path=chain.path,
            sandbox=order.sandbox or id,
            launched_by=by,
            created_at=now,
            expires_at=now + ttl,
        )
        issued = Issued(
            credential=credential,
            password=seal.new_password(id),
            url=config.gateway.url,
            ca_pem=Authority(ca).certificate_pem.decode(),
            environment=variables_of(config, placeholders),
            settings=config.client_settings(link.grant for link in chain.links),
            git=git_environment(granted, placeholders.__getitem__, author=dict),
            warnings=warnings,
        )
        self._record("credential_new", credential, by)  # first, so that none exists unrecorded
        kept = {"v": VERSION, "sha256": digest(issued.password.encode()), "ca": seal.id}
        body = credential.model_dump() | kept | {"placeholders": placeholders}
        self._stores.papers.put(KIND, id, body, expires=credential.expires_at)
        return issued

    def get(self, id: str) -> Credential | None:
        body = self._body(id)
        return Credential.model_validate(body) if body else None

    def find(self, password: str) -> Credential | None:
        shown = password.encode(errors="replace")
        id = Seal(self.ca()).id_in(shown)
        return self.admit(Proof(id=id, sha256=digest(shown))) if id else None

    def admit(self, proof: Proof) -> Admission | None:
        body = self._body(proof.id)
        if body and hmac.compare_digest(body["sha256"], proof.sha256):
            return Admission.model_validate(body)
        return None

    def listed(self, scope: Scope) -> list[Credential]:
        """Those that still work, oldest first."""
        ca, bodies = Seal(self.ca()).id, (each.body for each in self._stores.papers.list(KIND))
        found = [Credential.model_validate(b) for b in bodies if _is_read(b) and b["ca"] == ca]
        seen = [each for each in found if scope.covers(LOCAL_ISSUER, each.project, each.path)]
        return sorted(seen, key=lambda each: (each.created_at, each.id))

    def revoke(self, id: str, *, by: str) -> Credential | None:
        """It takes effect before it is recorded, so that a full disk keeps nobody in."""
        credential = self.get(id)
        if not (credential and self._stores.papers.delete(KIND, id)):
            return None
        with suppress(Refusal):  # the gateways' roll call finds it, and no retry could record it
            self._stores.papers.put(*_EPOCH, {"v": VERSION})
        self._record("credential_revoke", credential, by)
        return credential

    def epoch(self) -> int:
        """Changes after each revocation."""
        paper = self._stores.papers.get(*_EPOCH)
        return paper.version if paper else 0

    def standing(self, ids: Iterable[str]) -> Standing:
        asked = set(ids)
        if len(asked) > _ONE_BY_ONE:
            gone = asked - {each.id for each in self._stores.papers.list(KIND)}
        else:
            gone = {id for id in asked if not self._body(id)}
        return Standing(gone=sorted(gone), ca=Seal(self.ca()).id)

    def _body(self, id: str) -> dict[str, Any] | None:
        paper = self._stores.papers.get(KIND, id)
        return paper.body if paper and _is_read(paper.body) else None

    def _record(self, act: str, credential: Credential, by: str) -> None:
        members = credential.model_dump(include={"project", "sandbox", "isolation", "expires_at"})
        about = {"credential": credential.id, "issuer": LOCAL_ISSUER, "agent": credential.path}
        self._stores.archive.record(act, members | about | {"by": by})


def _is_read(body: dict[str, Any]) -> bool:
    """A later format may hold a limit that this version would overlook."""
    return body.get("v") == VERSION
