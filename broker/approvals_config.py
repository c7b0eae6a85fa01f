"""The `approvals:` section of `exeat.yaml`."""

from policies.model import Model, Seconds


class ApprovalsConfig(Model):
    timeout: Seconds = 120
    """For which a request is held. Silence denies."""
