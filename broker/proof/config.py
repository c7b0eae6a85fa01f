"""The `retention` section of `exeat.yaml`."""

from policies.model import Model


class Retention(Model):
    pass
