"""Who may do what to a sandbox. One with no team counts as the whole fleet's."""

from exeat.config.access import EVERY, Role
from exeat.sandboxes.terms import SandboxInfo
from exeat.service.principal import Principal


def may_see(who: Principal, info: SandboxInfo) -> bool:
    return _is_let_in(who, info)


def may_use(who: Principal, info: SandboxInfo) -> bool:
    """Whoever can run a command or leave a file there can act as any agent that is attached."""
    return _is_let_in(who, info, Role.LAUNCHER) and all(
        who.may_run(each.path) for each in info.agents
    )


def may_stop(who: Principal, info: SandboxInfo) -> bool:
    """So that nobody can lock an owner out by attaching an agent."""
    return may_remove(who, info) or may_use(who, info)


def may_remove(who: Principal, info: SandboxInfo) -> bool:
    return _is_in_charge(who, info, Role.LAUNCHER)


def _is_in_charge(who: Principal, info: SandboxInfo, *roles: Role) -> bool:
    """An owner who has left the team has left its sandboxes too."""
    team = info.team or EVERY
    return who.has(Role.ADMIN, team=team) or (who.name == info.owner and who.has(*roles, team=team))


def _is_let_in(who: Principal, info: SandboxInfo, *roles: Role) -> bool:
    if info.visibility == "everyone":
        return who.has(*roles)
    if info.visibility == "team":
        return who.has(*roles, team=info.team or EVERY)
    return _is_in_charge(who, info, *roles)
