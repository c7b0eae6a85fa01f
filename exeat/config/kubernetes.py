"""The `kubernetes` section of `exeat.yaml`: what goes into a governed pod."""

from policies.model import Model


class KubernetesConfig(Model):
    pass
