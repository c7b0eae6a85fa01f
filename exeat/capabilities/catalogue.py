"""The capabilities that a configuration knows, and the rules that they come to."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import yaml

from broker.config import GrantConfig, Names
from exeat.capabilities.registries import CLIENTS, RegistriesConfig, Registry, client_variables
from exeat.spelling import suggest
from policies.errors import ExeatError
from policies.grants import MAX_RULES, AllowRule, AllowRules, DenyRules, Grant
from policies.model import Model


class Capability(Model):
    capabilities: Names = ()
    """Others that it includes."""
    allow: AllowRules = ()
    deny: DenyRules = ()
    ask: DenyRules = ()


class NoRegistry(ExeatError):
    """This machine can't say where a client's registry is."""


@cache
def shipped() -> dict[str, object]:
    text = Path(__file__).with_name("shipped.yaml").read_bytes()
    return dict(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))


def names(own: Iterable[str] = ()) -> list[str]:
    return list(dict.fromkeys([*own, *shipped(), *CLIENTS]))


class Catalogue:
    """A team's capability replaces a shipped one of its name, so a new release breaks no file."""

    def __init__(
        self,
        own: Mapping[str, Capability] | None = None,
        registries: RegistriesConfig | None = None,
    ) -> None:
        self.own = own or {}
        self.registries: dict[str, Sequence[Registry]] = {
            name: listed for name, listed in registries or () if listed
        }

    def expand[G: GrantConfig](
        self, written: G, inherited: tuple[AllowRule, ...], missing: list[str] | None = None
    ) -> G:
        """`written` with its capabilities' rules after its own, which so keep their numbers.

        A registry that can't be found is an error, unless there is a `missing` to add it to.
        """
        if not written.capabilities:
            return written
        parts = self._included(written.capabilities, missing)
        update: dict[str, object] = {"capabilities": ()}
        for key in ("allow", "deny", "ask"):
            own = inherited if getattr(written, key) == "inherit" else getattr(written, key)
            update[key] = rules = (*own, *(rule for part in parts for rule in getattr(part, key)))
            if len(rules) > MAX_RULES:
                raise ExeatError(f"with its capabilities, {key} has over {MAX_RULES} rules")
        return written.model_copy(update=update)

    def client_settings(self, grants: Sequence[Grant]) -> dict[str, str]:
        """For the registries that are configured or in use, where every grant names the host."""
        return client_variables(
            {
                name: [each for each in listed if each.is_named_by(grants)]
                for name, listed in self.registries.items()
            }
        )

    def _included(self, wanted: Iterable[str], missing: list[str] | None) -> list[Capability]:
        parts, ahead = [], list(dict.fromkeys(wanted))
        for name in ahead:  # grows as capabilities include others
            try:
                parts.append(part := self._find(name))
            except NoRegistry as error:
                if missing is None:
                    raise
                missing.append(str(error))
            else:
                ahead += [other for other in dict.fromkeys(part.capabilities) if other not in ahead]
        return parts

    def _find(self, name: str) -> Capability:
        if name in self.own:
            return self.own[name]
        if name in CLIENTS:
            rules = (rule for registry in self._of(name) for rule in registry.rules(name))
            return Capability(allow=tuple(rules))
        if name in shipped():
            return Capability.model_validate(shipped()[name])
        hint = suggest(name, names(self.own), "capabilities")
        raise ExeatError(f"there is no capability {name!r}", hint)

    def _of(self, name: str) -> Sequence[Registry]:
        if name not in self.registries:
            from exeat.capabilities.clients import discover

            self.registries[name] = discover(name)
        if not self.registries[name]:
            raise NoRegistry(
                f"{name} grants nothing: no {CLIENTS[name]} outside the folders that sandboxes "
                "write names a registry",
                f"install {CLIENTS[name]}, or write registries: {{{name}: URL}}",
            )
        return self.registries[name]
