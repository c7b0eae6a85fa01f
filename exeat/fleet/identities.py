"""Who a joined sidecar acts as: the broker signs or checks the chain, and binds it to the asker."""

import time
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker import keys
from broker.keyfiles import read_private_key, read_unverified_links
from broker.minting import Held, add_task
from broker.remote.line import Line
from broker.remote.seats import Seat
from broker.remote.wire import ROOT, Asking, Binding, Presenting, challenge
from exeat.config import Config
from exeat.fleet.charter import Joined, explaining, joined
from exeat.fleet.link import line_to
from exeat.home import state_home
from exeat.identity import Identity, name_of
from exeat.spelling import suggest
from exeat.terminal import note
from policies.errors import ExeatError, Refusal

REUSE = 0.4  # of a chain's life; a session renews at a half
BELIEVED = 0.5  # seconds for which a broker that could not bind an agent is not asked again
RECHECK = 30  # seconds between asking whether a chain file is still trusted


def at_broker(
    config: Config, agent: str | None, task: str | None, chain: Path | None, key: Path | None
) -> Identity:
    config = joined(config, state_home())
    if chain:
        return Presented(config, chain, key, task)
    who, runs = f"the broker lets {config.charter.name} run", [*config.charter.runs]
    if not runs:
        raise ExeatError(f"{who} no agent", "add it under `identities:` in the broker's exeat.yaml")
    if agent is None and len(runs) > 1:
        raise ExeatError("name an agent with --agent", suggest("", runs, "agents"))
    if agent is not None and agent not in runs:
        hint = suggest(agent.rpartition("/")[2], runs, "agents")
        raise ExeatError(f"{who} no agent {agent!r}", hint)
    return Bound(agent or runs[0], task)


class Bound(Identity):
    """An agent of the broker's configuration. Its key is made here, and never leaves."""

    renewable = True

    def __init__(self, name: str, task: str | None, vacancy: tuple[str, str] | None = None) -> None:
        self._name, self.task, self._vacancy = name, task, vacancy
        self._seat: Seat | None = None
        self._held: Held | None = None
        self._binding: Binding | None = None
        self._stamp = ""
        self._reuse_until = 0.0

    @property
    def name(self) -> str:
        return self._name

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        now, config = time.time() if now is None else now, joined(config, home)
        if (stamp := config.charter.runs.get(self._name)) is None:
            raise ExeatError(f"the broker does not let {config.charter.name} run {self._name}")
        held, unchanged = self._held, stamp == self._stamp and self._seat and self._seat.users
        if held and unchanged and (self.once or now < self._reuse_until):
            return held
        key, line = Ed25519PrivateKey.generate(), line_to(config)
        if self.task is not None and len(self.task) > 256:
            raise ExeatError("that task id is too long", "use up to 64 characters")
        asking = Asking(
            holder=keys.encode(key.public_key().public_bytes_raw()),
            agent=self._name,
            task=self.task,
            until=held.chain.expires_at if held and self.once else None,
            stamp=stamp,
            follows=self._binding.id if self._binding else None,
            vacancy=None if self._binding else self._vacancy,
        )
        binding = _bind(config, line, asking)
        held = Held(binding.chain(now), key)
        self._seat = line.seats.take(self._seat, binding, held.chain)
        self._held, self._binding, self._stamp = held, binding, stamp
        self._reuse_until = now + REUSE * (held.chain.expires_at - now)
        self.launched_by = binding.launched_by or None
        return held


def _bind(config: Joined, line: Line, asking: Asking) -> Binding:
    """After one has waited in vain the rest fail at once, or a reload would wait for each."""
    until, setback = config.setbacks.get(asking.agent, (0.0, None))
    if setback and time.monotonic() < until:
        raise Refusal(setback.code, setback.reason, setback.hint)
    try:
        with explaining(line):
            return line.call("POST", f"{ROOT}/bindings", Binding, asking)
    except Refusal as refusal:
        if refusal.code.status == 503:
            config.setbacks[asking.agent] = time.monotonic() + BELIEVED, refusal
        raise


class Presented(Identity):
    """A chain file. The broker takes it only from the holder of its key."""

    renewable = False

    def __init__(self, config: Joined, file: Path, key: Path | None, task: str | None) -> None:
        self.task = task
        self._config = config
        self._links = tuple(read_unverified_links(file))
        self._key = read_private_key(key) if key else None
        self._seat: Seat | None = None
        self._held: Held | None = None
        self._ended: Held | None = None
        self._checked: tuple[str, float] = ("", 0.0)  # under which edition, and when

    @property
    def name(self) -> str:
        held = self._held or self.hold(self._config, state_home())
        return name_of(held.chain, len(self._links))

    def hold(self, config: Config, home: Path, now: float | None = None) -> Held:
        now = time.time() if now is None else now
        if isinstance(config, Joined):
            self._config = config
        line, edition = line_to(self._config), self._config.charter.edition
        if not (self._held and self._seat and self._seat.users):
            self._held, self._ended = self._present(line, home, now), None
        elif edition == self._checked[0] and now < self._checked[1] + RECHECK:
            return self._ended or self._held
        else:
            self._check(line, self._held, now)
        self._checked = edition, now
        return self._ended or self._held

    def _present(self, line: Line, home: Path, now: float) -> Held:
        key = self._key or keys.local_key(home, "holder")
        proof = key.sign(challenge(self._config.charter.identity, self._links, int(now)))
        presenting = Presenting(links=self._links, time=int(now), proof=keys.encode(proof))
        with explaining(line):
            binding = line.call("POST", f"{ROOT}/presentations", Binding, presenting)
        held = Held(binding.chain(now), key)
        if self.task is not None:
            held = add_task(held, self._config.agents, self.task, None, now)
        self._seat = line.seats.take(None, binding, held.chain)
        self.launched_by = binding.launched_by or None
        return held

    def _check(self, line: Line, held: Held, now: float) -> None:
        try:
            line.call("POST", f"{ROOT}/standings", object, line.seats.ref(self._links))
            self._ended = None
        except Refusal as refusal:
            # While the broker is away, the time for which a sidecar may carry on decides.
            if refusal.code.status != 503 and self._ended is None:
                note(f"{held.chain.path} is cut off: {refusal}")
                self._ended = Held(held.chain.ended(now), held.key)
