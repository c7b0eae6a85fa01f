"""Who may sign a chain's first link, beside this machine's own key."""

from policies.model import ConfigPath, Model


class IssuerConfig(Model):
    key: ConfigPath | None = None
