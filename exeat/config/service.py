"""The `service` section of `exeat.yaml`: how `exeat broker` listens and knows people."""

from policies.model import Model


class ServiceConfig(Model):
    pass
