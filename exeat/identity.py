"""Who a command acts as: an agent of the configuration, or the holder of a chain file."""

import hashlib
import time
from abc import ABC, abstractmethod
from pathlib import Path

from broker.chains import Chain
from broker.issuers import verify_presented
from broker.keyfiles import read_private_key, read_unverified_links
from broker.keys import local_key
from broker.minting import Held, add_task, mint_held
from exeat.config import Config
from exeat.home import state_home
from exeat.terminal import note
from exeat.tiers import is_confirmed
from policies.errors import Code, ExeatError, Refusal


class Identity(ABC):
    task: str | None
    renewable: bool
    """Whether holding it again gives a later expiry."""
    launched_by: str | None = None
    """Once it is held, if a broker or `exeat bind` has said who."""
    once = False
    """Set before it is held, so that no change at a broker gives it a later expiry."""

    @staticmethod
    def of(
        config: Config,
        agent: str | None = None,
        task: str | None = None,
        chain: Path | None = None,
        key: Path | None = None,
    ) -> "Identity":
        if chain is None and key is not None:
            raise ExeatError("--key is the key of a chain's holder", "add --chain FILE")
        if chain is not None and agent is not None:
            raise ExeatError("--agent and --chain each say who is acting", "give only one")
        if config.broker:
            from exeat.fleet.identities import at_broker

            return at_broker(config, agent, task, chain, key)
        if chain is None:
            return _Configured(config.choose_agent(agent), task)
        return _Presented(config, chain, key, task)

    @property
    @abstractmethod
    def name(self) -> str:
        """The configured agent's. For a chain, a folder's name that no other agent can have."""

    @abstractmethod
    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        """The chain under `config`. Call it again to renew, and after each reload.

        A chain file that was held once and no longer verifies comes back expired, with no error:
        a reload that fails changes nothing, and would leave it in force. While it stands, the same
        object comes back. It may wait a few seconds for an issuer's JWKS.
        """


def admit(links: list[str], config: Config, home: Path, now: float) -> Chain:
    """All that can be checked of a chain file without its holder's key."""
    chain = verify_presented(links, config.issuers, home, now)
    if chain.project != config.project:
        raise Refusal(
            Code.CHAIN_INVALID,
            f"the chain is for the project {chain.project[:80]}, and this is {config.project}",
            "use that project's configuration; across machines, set the same `project:` in both",
        )
    if undefined := sorted(chain.secrets - config.secrets.keys()):
        reason = f"the chain has the secret {undefined[0]}, which the configuration does not define"
        raise Refusal(Code.CHAIN_INVALID, reason, "define it, or ask for a chain without it")
    confirmed = is_confirmed(chain, config.agents, config.issuers, config.confirmed_keys)
    return chain if confirmed else chain.unverified()


def name_of(chain: Chain, depth: int) -> str:
    """For the first `depth` links: a folder's name that no other agent can have."""
    path = chain.paths[depth - 1]
    digest = hashlib.sha256(f"{chain.issuer}:{path}".encode()).hexdigest()
    return f"{path.rpartition('/')[2]}@{digest[:16]}"


class _Configured(Identity):
    renewable = True

    def __init__(self, name: str, task: str | None) -> None:
        self._name, self.task = name, task

    @property
    def name(self) -> str:
        return self._name

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        return mint_held(home, config.project, config.agents, self.name, self.task, now)


class _Presented(Identity):
    renewable = False

    def __init__(self, config: Config, file: Path, key: Path | None, task: str | None) -> None:
        self.task = task
        self._config = config
        self._links = read_unverified_links(file)
        self._key = read_private_key(key) if key else None
        self._held: Held | None = None
        self._ended: Held | None = None

    @property
    def name(self) -> str:
        """A sandbox's home goes by it, so it is given only to the holder of the key."""
        chain = (self._held or self._prove(self._config, state_home(), time.time())).chain
        return name_of(chain, len(self._links))

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        now = time.time() if now is None else now
        if self._held is None:
            self._held = self._prove(config, home, now)
            return self._held
        try:
            chain = admit(self._links, config, home, now)
            if chain.issuer != self._held.chain.issuer:
                raise ExeatError(f"its issuer is now called {chain.issuer}", "start it again")
            if chain.trust != "verified" and self._held.chain.trust == "verified":
                raise ExeatError("it is no longer verified", "start it again")
        except Exception as error:  # whatever went wrong, the chain is no longer known to be good
            if self._ended is None:
                note(f"{self._held.chain.path} is cut off: {error}")
                self._ended = Held(self._held.chain.ended(now), self._held.key)
            return self._ended
        self._ended = None
        return self._held

    def _prove(self, config: Config, home: Path, now: float) -> Held:
        held = Held(admit(self._links, config, home, now), self._key or local_key(home, "holder"))
        return held if self.task is None else add_task(held, config.agents, self.task, None, now)
