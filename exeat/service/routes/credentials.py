"""Gateway credentials: launchers make and end them, and gateways ask whose they are.

No route takes a credential as proof of anything. The sandbox holds it, so alone it gets nothing.
"""

import re

from broker.chains import LOCAL_ISSUER
from exeat.config.access import Role
from exeat.gateway.registry import Registry
from exeat.gateway.terms import Admission, Charter, Credential, Issued, Order, Proof, Roll, Standing
from exeat.service.errors import Forbidden, NotFound
from exeat.service.principal import Principal
from exeat.service.routing import Audience, route
from exeat.service.service import Service


def registry_of(service: Service) -> Registry:
    return Registry(service.stores, service.home, lambda: service.keys.gateway_ca)


@route("POST", "/v1/credentials", to=Role.LAUNCHER, only="broker")
def new_credential(service: Service, who: Principal, body: Order) -> Issued:
    """Let a sandbox use the gateway as one of the team's agents."""
    config, scope = service.config, who.scope(Role.LAUNCHER)
    # An agent that does not exist is refused alike, so that no other team's names are told.
    path = config.agent_path(body.agent) if body.agent in config.agents else body.agent
    if not scope.covers(LOCAL_ISSUER, config.project, path):
        reason = f"{who.name} is not a launcher of a team with the agent {body.agent}"
        raise Forbidden(reason, "check the name, or ask an admin")
    return registry_of(service).issue(body, config, by=who.name)


@route("GET", "/v1/credentials", to=(Role.LAUNCHER, Role.AUDITOR), only="broker")
def list_credentials(service: Service, who: Principal) -> list[Credential]:
    """The team's credentials that still work."""
    return registry_of(service).listed(who.scope(Role.LAUNCHER, Role.AUDITOR))


@route("DELETE", "/v1/credentials/{id}", to=Role.LAUNCHER, only="broker")
def revoke_credential(service: Service, who: Principal, id: str) -> Credential:
    """Shut a sandbox out of every gateway."""
    registry, scope = registry_of(service), who.scope(Role.LAUNCHER)
    found = registry.get(id) if re.fullmatch("[0-9a-f]{16}", id) else None
    ours = found and scope.covers(LOCAL_ISSUER, found.project, found.path)
    if ours and (revoked := registry.revoke(id, by=who.name)):
        return revoked
    raise NotFound(f"there is no credential {id[:16]!r}", "`exeat credential list` shows them")


@route("POST", "/v1/sidecar/gateway/charter", to=Audience.SIDECAR)
def charter(service: Service, who: Principal) -> Charter:
    """The gateways' CA, with its key."""
    _require_gateway(who)
    service.record(who, "gateway_join", {})
    return Charter(ca=service.keys.gateway_ca.decode(), url=service.config.gateway.url)


@route("POST", "/v1/sidecar/gateway/admissions", to=Audience.SIDECAR)
def admit(service: Service, who: Principal, body: Proof) -> list[Admission]:
    """The credential that has this password, if there is one."""
    _require_gateway(who)
    found = registry_of(service).admit(body)
    if found and not who.may_run(found.path):
        reason = f"the gateway {who.name} may not serve this credential's agent"
        raise Forbidden(reason, "add the agent to its rule under identities:")
    return [found] if found else []


@route("GET", "/v1/sidecar/gateway/epoch", to=Audience.SIDECAR)
def epoch(service: Service, who: Principal) -> int:
    """A number that changes whenever a credential is revoked."""
    _require_gateway(who)
    return registry_of(service).epoch()


@route("POST", "/v1/sidecar/gateway/standing", to=Audience.SIDECAR)
def standing(service: Service, who: Principal, body: Roll) -> Standing:
    """Which of these credentials no longer work."""
    _require_gateway(who)
    return registry_of(service).standing(body.ids)


def _require_gateway(who: Principal) -> None:
    if not who.gateway:
        hint = "add `gateway: true` to its rule under identities: in the broker's configuration"
        raise Forbidden(f"{who.name} may not be a gateway", hint)
