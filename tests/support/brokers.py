"""A local broker as tests use it. Run as a module, it is another process on the same folder."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from broker.accounts import list_accounts
from broker.config import AgentConfig
from broker.interface import Context
from broker.local import LocalBroker
from broker.minting import mint
from policies.errors import Code, Refusal
from tokenizer.store import SecretStore

ROOT = Path(__file__).parents[2]
CHUNK = 1000


class Clock:
    def __init__(self, now=1_772_366_400.0):  # 2026-03-01 12:00 UTC
        self.now = now

    def __call__(self):
        return self.now


def agents(**configs):
    return {name: AgentConfig.model_validate(config) for name, config in configs.items()}


def family(home, name="lead", *, lead=None, child=None, task=None, project="acme"):
    """A chain for `lead`, or for its child `a` or `b`, with these budgets."""
    below = {"parent": "lead", "budget": child}
    return mint(home, project, agents(lead={"budget": lead}, a=below, b=below), name, task)


def open_broker(home, **options):
    return LocalBroker(home, SecretStore({}, {}), **options)


def recorder_for(broker, chain, sandbox="box"):
    return broker.recorder(Context(chain, sandbox, "launcher", "rev1", "namespace"))


def decide(recorder, path="/", code=None, **more):
    request = {"protocol": "https", "method": "GET", "host": "api.test", "port": 443}
    return recorder.decision(code=code, path=path, **request | more)


def balances(home, now=None):
    return {account.agent: account for account in list_accounts(home, now=now)}


async def until(condition, seconds=10):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        await asyncio.sleep(0.01)


@contextmanager
def other_process(home, job, name="a", limit=10**12):
    """Prints a line for each request that it would have sent."""
    command = [sys.executable, "-m", "tests.support.brokers", str(home), job, name, str(limit)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


async def _requests(broker, chain):
    allowance, recorder = broker.allowance(chain), recorder_for(broker, chain)
    while True:
        try:
            await allowance.spend_waiting(CHUNK, 0)
        except Refusal as refusal:
            if refusal.code is Code.BUDGET_SPENT:
                return
            assert refusal.code is Code.BUDGET_RESERVED
            continue
        decision_id = decide(recorder)
        await broker.flushed()
        os.write(1, f"{decision_id}\n".encode())
        recorder.outcome(decision_id, status=200, bytes_sent=CHUNK, bytes_received=0)


async def _sub_agents(broker, home, name, budget):
    """Prints the time of the start and of every request, of CHUNK bytes, until a cap is reached."""

    async def sub_agent(allowance):
        while True:
            try:
                allowance.admit(CHUNK) or await allowance.admit_waiting(CHUNK)
                allowance.spend(CHUNK, 0) or await allowance.spend_waiting(CHUNK, 0)
                os.write(1, f"{time.time()}\n".encode())
            except Refusal as refusal:
                if refusal.code is Code.BUDGET_SPENT:
                    return
                assert refusal.code.status == 429
                await asyncio.sleep(0.1)
            await asyncio.sleep(0)

    chains = [family(home, name, lead=json.loads(budget), task=f"t{n}") for n in range(25)]
    os.write(1, f"{time.time()}\n".encode())
    await asyncio.gather(*(sub_agent(broker.allowance(chain)) for chain in chains))


async def _main(home, job, name, limit):
    if job in ("race", "sub-agents"):
        os.write(1, b"ready\n")
        sys.stdin.readline()
    async with open_broker(home, segment_size=50_000) as broker:
        if job == "sub-agents":
            await _sub_agents(broker, home, name, limit)
            return
        chain = family(home, name, lead={"bytes": limit, "per": "total"})
        await asyncio.gather(*(_requests(broker, chain) for _ in range(4)))


if __name__ == "__main__":
    asyncio.run(_main(Path(sys.argv[1]), *sys.argv[2:]))
