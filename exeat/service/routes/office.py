"""What people do to a broker. The office applies the caller's teams."""

from functools import partial
from typing import Any

from broker.approvals import Case
from broker.chains import MAX_CHAIN_BYTES
from broker.keyfiles import to_jwks
from broker.revocations import Revocation
from exeat.office import interface as may
from exeat.office import terms
from exeat.office.local import LocalOffice
from exeat.office.store_books import StoreBooks
from exeat.service.principal import Principal
from exeat.service.revisions import Rulebook
from exeat.service.routes.audit import log_of
from exeat.service.routing import ANY_ROLE, ANYONE, route
from exeat.service.service import Service
from policies.model import Model

_with_a_chain = partial(route, "POST", max_body=2 * MAX_CHAIN_BYTES)


class Project(Model):
    project: str | None = None


def office_of(service: Service, who: Principal) -> LocalOffice:
    books = StoreBooks(service.stores, partial(log_of, service))
    policy = service.part(Rulebook).policy if service.face == "broker" else None
    return LocalOffice(books, service.home, service.config, who, policy)


@route("GET", "/v1/accounts", to=ANY_ROLE)
def accounts(service: Service, who: Principal, query: Project) -> list[terms.Standing]:
    """What each agent has spent in its present window."""
    return office_of(service, who).accounts(query.project)


@route("POST", "/v1/top-ups", to=may.TOPS_UP)
def top_up(service: Service, who: Principal, body: terms.TopUp) -> terms.ToppedUp:
    """Raise an account's caps for its present window."""
    return office_of(service, who).top_up(body)


@route("GET", "/v1/approvals", to=may.LISTS_CASES)
def cases(service: Service, who: Principal, query: Project) -> list[Case]:
    """Requests that wait, and approvals that still hold, without their queries and bodies."""
    return office_of(service, who).cases(query.project)


@route("GET", "/v1/approvals/{id}", to=may.ANSWERS)
def case(service: Service, who: Principal, id: str) -> terms.Shown:
    """One waiting request whole."""
    return terms.Shown(office_of(service, who).case(id))


@route("POST", "/v1/approvals/{id}/approve", to=may.ANSWERS)
def approve(service: Service, who: Principal, id: str, body: terms.Yes) -> terms.Shown:
    """Let a waiting request go, and for `seconds` its like."""
    return terms.Shown(office_of(service, who).approve(id, body.seconds))


@route("POST", "/v1/approvals/{id}/deny", to=may.ANSWERS)
def deny(service: Service, who: Principal, id: str, body: terms.No) -> terms.Shown:
    """Refuse a waiting request, or end an approval."""
    return terms.Shown(office_of(service, who).deny(id, body.reason))


@route("GET", "/v1/revocations", to=ANY_ROLE)
def revocations(service: Service, who: Principal, query: Project) -> list[Revocation]:
    """What is revoked, oldest first."""
    return office_of(service, who).revocations(query.project)


@_with_a_chain("/v1/revocations", to=may.REVOKES)
def revoke(service: Service, who: Principal, body: terms.Target) -> terms.Outcome:
    """Cut off an agent or a link, with its descendants."""
    return office_of(service, who).revoke(body)


@route("POST", "/v1/revocations/undo", to=may.RESTORES)
def restore(service: Service, who: Principal, body: terms.Target) -> terms.Outcome:
    """Restore a configured agent, or a task of one."""
    return office_of(service, who).restore(body)


@_with_a_chain("/v1/chains/show", to=ANY_ROLE)
def chains(service: Service, who: Principal, body: terms.Acting) -> list[terms.Row]:
    """What each link is left: of one chain, or with an empty body, of every agent."""
    return office_of(service, who).chains(body)


@_with_a_chain("/v1/chains/tip", to=ANY_ROLE)
def tip(service: Service, who: Principal, body: terms.Acting) -> terms.Tip:
    """Verify a chain. Gives its holder's key and, for a `task`, the link for it to sign."""
    return office_of(service, who).tip(body)


@_with_a_chain("/v1/check", to=ANY_ROLE)
def check(service: Service, who: Principal, body: terms.Inquiry) -> terms.Verdict:
    """Whether a request would be allowed, link by link. Nothing is sent or recorded."""
    return office_of(service, who).check(body)


@route("POST", "/v1/delegations", to=may.DELEGATES, only="broker")
def delegate(service: Service, who: Principal, body: terms.Delegation) -> terms.Delegated:
    """Sign a narrower chain, below one of the caller's agents, for another holder's key."""
    return office_of(service, who).delegate(body)


@_with_a_chain("/v1/delegations/draft", to=may.DELEGATES, only="broker")
def draft(service: Service, who: Principal, body: terms.Delegation) -> terms.Draft:
    """Check a delegation below a presented chain, and give the link for its holder to sign."""
    return office_of(service, who).draft(body)


@_with_a_chain("/v1/delegations/signed", to=may.DELEGATES, only="broker")
def register(service: Service, who: Principal, body: terms.Texts) -> terms.Delegated:
    """Record a chain whose holder has signed a draft."""
    return office_of(service, who).register(body)


@route("POST", "/v1/secrets/check", to=may.TRIES_SECRETS, only="broker")
def try_secrets(service: Service, who: Principal, body: terms.SecretsTrial) -> terms.SecretsReport:
    """Read secrets as a sidecar would, and say whether that worked. No value is given."""
    report = office_of(service, who).try_secrets(body)
    service.record(who, "secrets_check", {"secrets": sorted({r["secret"] for r in report.rows})})
    return report


@route("GET", "/v1/keys/issuer", to=ANYONE, only="broker")
def issuer_keys(service: Service) -> dict[str, Any]:
    """The public keys that this broker's chains are signed with, as a JWKS."""
    return to_jwks(service.keys.issuers)
