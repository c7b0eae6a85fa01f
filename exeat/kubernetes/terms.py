"""How a pod in gateway mode trades its service-account token for a gateway credential."""

from pydantic import BaseModel, Field

from policies.model import Model

AUTHORITY_PATH = "/v1/sidecar/pod/authority"
CREDENTIAL_PATH = "/v1/sidecar/pod/credential"
DEPARTURE_PATH = "/v1/sidecar/pod/departure"
PATHS = (AUTHORITY_PATH, CREDENTIAL_PATH, DEPARTURE_PATH)


class PodAuthority(BaseModel):
    ca_pem: str
    """The certificate that the gateways' leaves chain to."""


class PodCredential(BaseModel):
    password: str = Field(repr=False)
    seconds: int
    """How long it lasts."""


class Departure(Model):
    password: str = Field(repr=False, max_length=512)
