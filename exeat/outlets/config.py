"""The `collectors` section of `exeat.yaml`."""

from policies.model import Model


class Collector(Model):
    pass
