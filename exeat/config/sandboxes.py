"""The `sandboxes` section of `exeat.yaml`: the manager of lasting sandboxes."""

from policies.model import Model


class SandboxesConfig(Model):
    pass
