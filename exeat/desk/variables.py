"""The variables that make a program act as one member of a family."""

from functools import cache

from exeat.config import Config
from exeat.desk.family import Member
from exeat.environment import git_environment, git_identity, proxy_environment
from sidecar.caller import Caller
from tokenizer.config import SecretConfig

# Read once, at the first launch: later, a sandbox may have chosen which files git would read.
_author = cache(git_identity)


def secrets_of(caller: Caller, config: Config) -> dict[str, SecretConfig]:
    """Those that it has a placeholder for."""
    held = caller.placeholders.environment()
    return {
        name: secret
        for name, secret in config.secrets.items()
        if name in caller.chain.secrets and (not secret.env or secret.env in held)
    }


def git_settings(caller: Caller, config: Config) -> dict[str, str]:
    return git_environment(secrets_of(caller, config), caller.placeholders.of, _author)


def named_proxy(member: Member) -> dict[str, str]:
    """For one that shares a listener, and is known there by its password."""
    return {
        **proxy_environment(f"http://exeat:{member.password}@{member.address}"),
        # Or git would wait for a 407, which never comes: with no credential it is the default.
        "GIT_HTTP_PROXY_AUTHMETHOD": "basic",
    }


def overlay(child: Member, parent: Member, config: Config) -> dict[str, str]:
    """Laid over the parent's environment, in the parent's sandbox."""
    blanks = dict.fromkeys(parent.caller.placeholders.environment(), "")
    if git_settings(parent.caller, config):
        blanks["GIT_CONFIG_COUNT"] = "0"
    return {
        **blanks,
        **named_proxy(child),
        **git_settings(child.caller, config),
        **child.caller.placeholders.environment(),
    }
