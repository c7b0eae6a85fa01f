"""The `gateway` section of `exeat.yaml`."""

from policies.model import Model


class GatewayConfig(Model):
    pass
