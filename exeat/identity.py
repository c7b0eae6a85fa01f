"""Who a command acts as: an agent of the configuration, or the holder of a chain file."""

import time
from abc import ABC, abstractmethod
from pathlib import Path

from broker.chains import LOCAL_ISSUER, Chain, verify_chain
from broker.keyfiles import read_private_key, read_unverified_links
from broker.keys import local_key
from broker.minting import Held, add_task, mint_held
from exeat.config import Config
from policies.errors import ExeatError


class Identity(ABC):
    name: str
    """The configured agent's name, or the path on the chain file."""
    task: str | None
    renewable: bool
    """Whether holding it again gives a later expiry."""

    @staticmethod
    def of(
        config: Config,
        agent: str | None = None,
        task: str | None = None,
        chain: Path | None = None,
        key: Path | None = None,
    ) -> "Identity":
        if chain is None:
            if key is not None:
                raise ExeatError("--key is the key of a chain's holder", "add --chain FILE")
            return _Configured(config.choose_agent(agent), task)
        if agent is not None:
            raise ExeatError("--agent and --chain each say who is acting", "give only one")
        return _Presented(chain, key, task)

    @abstractmethod
    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        """The chain under `config`. Call it again to renew, and after each reload."""


class _Configured(Identity):
    renewable = True

    def __init__(self, name: str, task: str | None) -> None:
        self.name, self.task = name, task

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        return mint_held(home, config.project, config.agents, self.name, self.task, now)


class _Presented(Identity):
    renewable = False

    def __init__(self, chain: Path, key: Path | None, task: str | None) -> None:
        self._links = read_unverified_links(chain)
        self._key = read_private_key(key) if key else None
        self.name, self.task = chain.stem, task

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        now = time.time() if now is None else now
        chain: Chain = verify_chain(
            self._links, {LOCAL_ISSUER: [local_key(home, "issuer").public_key()]}, now
        )
        if chain.project != config.project:
            raise ExeatError(f"the chain is for the project {chain.project}")
        held = Held(chain, self._key or local_key(home, "holder"))
        return held if self.task is None else add_task(held, config.agents, self.task, None, now)
