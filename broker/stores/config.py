"""The `stores` section of `exeat.yaml`."""

from policies.model import Model


class StoresConfig(Model):
    pass
