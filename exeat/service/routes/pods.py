"""Pods in gateway mode, whose relays get their own credentials. `identities:` decides."""

from exeat.gateway.terms import Order
from exeat.kubernetes import terms
from exeat.kubernetes.tenancy import Tenancy
from exeat.kubernetes.terms import Departure, PodAuthority, PodCredential
from exeat.service.errors import Forbidden
from exeat.service.principal import Pod, Principal
from exeat.service.routes.credentials import registry_of
from exeat.service.routing import Audience, chore, route
from exeat.service.service import Service
from sidecar.authority import Authority


@route("POST", terms.AUTHORITY_PATH, to=Audience.SIDECAR, only="broker")
def pod_authority(service: Service) -> PodAuthority:
    """The certificate that a pod behind the gateway must trust."""
    return PodAuthority(ca_pem=Authority(service.keys.gateway_ca).certificate_pem.decode())


@route("POST", terms.CREDENTIAL_PATH, to=Audience.SIDECAR, only="broker")
def pod_credential(service: Service, who: Principal, body: Order) -> PodCredential:
    """Let the calling pod use the gateway, for as long as its agent's chain lasts."""
    config, pod = service.config, _pod(who)
    if body.agent not in config.agents or not who.may_run(config.agent_path(body.agent)):
        raise Forbidden(
            f"{who.name} may not run as {body.agent}",
            "add it under `identities:` in the broker's configuration",
        )
    sandbox = f"{pod.namespace}/{pod.name}"
    order = body.model_copy(update={"sandbox": sandbox, "runtime": "kubernetes", "ttl": None})
    issued = service.part(_tenancy).issue(pod.uid, order, config, by=who.name)
    seconds = issued.credential.expires_at - issued.credential.created_at
    return PodCredential(password=issued.password, seconds=seconds)


@route("POST", terms.DEPARTURE_PATH, to=Audience.SIDECAR, only="broker")
def pod_departure(service: Service, who: Principal, body: Departure) -> None:
    """End a credential of the calling pod's."""
    service.part(_tenancy).take_back(_pod(who).uid, body.password, by=who.name)


@chore(every=1, only="broker")
def shut_out_revoked_pods(service: Service) -> None:
    service.part(_tenancy).follow_revocations()


def _tenancy(service: Service) -> Tenancy:
    return Tenancy(registry_of(service), service.stores.papers)


def _pod(who: Principal) -> Pod:
    if not (who.pod and who.pod.uid):
        reason = f"{who.name} is not a pod"
        raise Forbidden(reason, "use a token that the kubelet projected, or `exeat credential new`")
    return who.pod
