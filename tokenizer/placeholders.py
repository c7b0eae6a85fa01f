"""The stand-ins that one sandbox holds in place of real secrets."""

import asyncio
import re
from collections.abc import Iterable, Mapping

from policies.errors import Code, ExeatError, Refusal
from policies.hosts import Endpoint
from tokenizer.catalogue import AT_BROKER
from tokenizer.config import SecretConfig, Shape
from tokenizer.context import Holder
from tokenizer.finder import Finder, Found, Header
from tokenizer.minting import Mint
from tokenizer.secret import MAX_SECRET, Secret
from tokenizer.shapes import imitate, invent, looks_like_a_token
from tokenizer.store import OUTAGES, SecretStore

__all__ = ["Found", "Placeholders", "invent_placeholders"]

MIN_GIVEN = 11  # characters: the shortest that a `shape` can have


def invent_placeholders(configs: Mapping[str, SecretConfig]) -> dict[str, str]:
    """From each secret's description alone, for a sandbox that is made before its sidecar."""
    return {name: invent(config.shape or Shape()) for name, config in configs.items()}


def check_given(given: Mapping[str, str]) -> None:
    """Raises `ExeatError` unless these can serve as one sandbox's placeholders."""
    for name, text in given.items():
        if not re.fullmatch(rf"[A-Za-z0-9._~-]{{{MIN_GIVEN},{MAX_SECRET}}}", text):
            reason = f"the placeholder given for {name[:64]} will not do"
            raise ExeatError(reason, f"use {MIN_GIVEN} to {MAX_SECRET} letters, digits and ._~-")
        if any(text in other for owner, other in given.items() if owner != name):
            reason = f"the placeholder given for {name[:64]} is part of another secret's"
            raise ExeatError(reason, "make each at random")


class Placeholders:
    """Random, and good in this sandbox alone, so one that leaks is worth nothing."""

    def __init__(self, store: SecretStore, holder: Holder | None = None) -> None:
        self.holder = holder
        self.scrubber = store.scrubber
        """For the replies to this sandbox."""
        self._store = store
        self._placeholders: dict[str, str] = {}
        self._configs: dict[str, SecretConfig] = {}  # the last seen of each issued secret
        self._mint = Mint(store.scrubber)
        self._finder = self._new_finder()

    def keep_apart(self) -> None:
        """Before its first request, in a process whose sandboxes do not trust each other."""
        self.scrubber = self._store.scrubber.view()
        self._mint = Mint(self.scrubber)
        self._finder = self._new_finder()

    async def issue(
        self, names: Iterable[str], given: Mapping[str, str] | None = None
    ) -> list[str]:
        """Give each secret a placeholder, unless it has one, and return warnings.

        `given` holds any that were chosen elsewhere. Those of secrets not in `names` are ignored.
        Raises `ExeatError`, and issues none, if a secret has a fault that waiting will not mend.
        """
        new = {name: self._config(name) for name in names if name not in self._placeholders}
        self._check_variables(new)
        if chosen := {name: text for name, text in (given or {}).items() if name in new}:
            check_given(self._placeholders | chosen)
        outcomes = await asyncio.gather(*map(self._try_to_read, new))
        issued, warnings = {}, []
        for (name, config), outcome in zip(new.items(), outcomes, strict=True):
            if outcome is None:
                issued[name] = invent(config.shape or Shape())
            elif isinstance(outcome, Secret):
                issued[name] = invent(config.shape) if config.shape else imitate(outcome)
            elif outcome.code in OUTAGES:
                issued[name] = invent(config.shape or Shape())
                what = "Vault" if outcome.code.startswith("vault") else "that"
                warnings.append(
                    f"{outcome.reason}; requests that need it fail until {what} is back"
                )
            else:
                raise ExeatError(f"{outcome.reason} [{_shown(config.shown_source)}]", outcome.hint)
        self._placeholders = issued | chosen | self._placeholders  # another call may have won
        self._configs |= new
        self._finder = self._new_finder()
        return warnings

    def of(self, name: str) -> str:
        return self._placeholders[name]

    def environment(self) -> dict[str, str]:
        configs = self._store.configs
        held = [
            configs[n].variables(text) for n, text in self._placeholders.items() if n in configs
        ]
        return {name: value for variables in held for name, value in variables.items()}

    def find(self, endpoint: Endpoint, headers: Iterable[Header], query: bytes) -> Found:
        return self.finder().find(endpoint, headers, query)

    def find_login(self, endpoint: Endpoint, password: bytes) -> Found:
        return self.finder().find_login(endpoint, password)

    def release(self) -> None:
        """Its holder has ended, or been revoked."""
        if self._mint.tokens:
            self._mint.clear()
        if self.holder:
            self._store.release(self.holder)

    def finder(self) -> Finder:
        finder, granted = self._finder, self.holder and self.holder.secrets
        if (
            finder.configs is not self._store.configs
            or finder.granted is not granted
            or finder.minted is not self._mint.tokens
        ):
            finder = self._finder = self._new_finder()
        return finder

    def _new_finder(self) -> Finder:
        configs, granted = self._store.configs, self.holder.secrets if self.holder else None
        self._configs = {name: configs.get(name, last) for name, last in self._configs.items()}
        self.scrubber.grant([*self._placeholders, *(granted or ())])
        return Finder(configs, self._placeholders, self._configs, granted, self._mint)

    def _config(self, name: str) -> SecretConfig:
        if name not in self._store.configs:
            raise ExeatError(f"no secret named {name} is configured", "define it under secrets:")
        return self._store.configs[name]

    def _check_variables(self, new: dict[str, SecretConfig]) -> None:
        owners: dict[str, str] = {}
        for name, config in self._store.configs.items():
            held = name in new or name in self._placeholders
            for variable in config.variables("") if held else ():
                if owners.setdefault(variable, name) != name:
                    raise ExeatError(
                        f"secrets {owners[variable]} and {name} both set {variable} in one sandbox",
                        "give each its own env",
                    )

    async def _try_to_read(self, name: str) -> Secret | Refusal | None:
        if self.holder is None and self._store.configs[name].is_scoped:
            return None
        try:
            return await self._store.get(name, self.holder)
        except Refusal as refusal:  # a broker gives a revoked agent nothing, until that is undone
            return None if refusal.code is Code.CHAIN_REVOKED else refusal


def _shown(source: str) -> str:
    """`env:$TOKEN`, expanded by a shell or a template, is the secret itself."""
    kind, _, rest = source.partition(":")
    if kind == AT_BROKER:
        return "at the broker"
    if looks_like_a_token(rest.rpartition("/")[2].encode()):
        return f"its {kind}: source looks like a token, and is not shown"
    return source
