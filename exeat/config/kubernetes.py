"""The `kubernetes` section of `exeat.yaml`: what goes into a governed pod."""

from ipaddress import IPv4Address
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from policies.config import Url
from policies.model import LOWER_CASE, ONE_OR_MANY, ConfigPath, Model

Mode = Literal["sidecar", "gateway"]

_Word = Annotated[str, StringConstraints(pattern=r"^[!-#%-~]{1,512}$")]
_Words = Annotated[tuple[_Word, ...], ONE_OR_MANY]
_User = Annotated[int, Field(ge=1, lt=65534)]


class ClusterGateway(Model):
    url: Url
    """Of the gateway's Service, by the name on its certificate."""
    exchange_url: Url
    """Of `exeat pod exchange`, behind the same Service."""
    address: IPv4Address | None = None
    """The Service's cluster IP, since pods have no DNS. The webhook looks it up if it is absent."""
    namespace: _Word
    """Where the gateway runs."""
    labels: Annotated[dict[_Word, _Word], Field(min_length=1)]
    """By which a NetworkPolicy selects the gateway's pods."""


class KubernetesConfig(Model):
    image: _Word = "exeat:0.1.0"
    """Of the containers that are added to a pod."""
    image_pull_secrets: _Words = ()
    """Added to each pod. They must exist in its namespace."""
    broker_url: Url | None = None
    """Where sidecars find the broker."""
    ca_file: ConfigPath | None = None
    """Vouches for the broker and the gateway, in place of the system's roots."""
    audience: _Word = "exeat-broker"
    """Of the service-account tokens that the broker accepts."""
    mode: Annotated[Mode, LOWER_CASE] = "sidecar"
    """For a pod that names none."""
    gateway: ClusterGateway | None = None
    """Needed for gateway mode."""
    runtime_classes: dict[Literal["container", "kernel", "vm"], _Word] = Field(default_factory=dict)
    """The RuntimeClass of each isolation level."""
    sidecar_user: _User = 15001
    """The sidecar's user and group. Only its packets leave the pod."""
    workload_user: _User = 1000
    """The user of a container that names none, since an image's own can't be seen."""
    devices: _Words = ()
    """The extended resources that a pod may ask for, such as nvidia.com/gpu."""
    resources: dict[Literal["requests", "limits"], dict[_Word, _Word]] = Field(
        default={"requests": {"cpu": "50m", "memory": "96Mi"}, "limits": {"memory": "512Mi"}}
    )
    """Of each container that is added."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.sidecar_user == self.workload_user:
            raise ValueError("sidecar_user and workload_user must differ")
        if self.mode == "gateway" and self.gateway is None:
            raise ValueError("mode: gateway needs the key gateway")
        return self
