"""Teams, who has which role in them, and which sidecars may run as which agent."""

from policies.model import Model


class Team(Model):
    pass


class RoleBinding(Model):
    pass


class IdentityRule(Model):
    pass
