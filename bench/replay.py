"""`exeat policy replay` over a long journal and over a tenth of it."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError
from bench.lab import Lab
from bench.processes import ROOT, output_of
from bench.results import Figure, Row
from broker.interface import Context
from broker.local import LocalBroker
from broker.minting import mint
from exeat.config import load
from tokenizer.store import SecretStore

RECORDS = 1_000_000
A_RUN = 1000  # requests from each sandbox
CHANGED = 10  # one request in this many is one that the candidate refuses

# The peak is read from /proc, since getrusage would start from that of the process that forked.
_REPLAY = """
import re
from exeat.cli import main
main(["policy", "replay", "--format", "jsonl"])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def replay_memory(lab: Lab) -> Iterator[Row]:
    """Peak memory of a replay of a million requests, every URL different, against a tenth"""
    count = lab.scaled(RECORDS)
    short, long = (Figure(f"{n:,} requests", peak(lab.folder(), n)) for n in (count // 10, count))
    yield Row(f"Replay of {count:,} requests, peak memory", "MB", long, short, "≤", 1.1, False)


def peak(folder: Path, count: int) -> float:
    """In MB. Fails unless the replay found each change."""
    _configure(folder, ["GET", "POST"])
    asyncio.run(_fill(folder, count))
    _configure(folder, ["GET"])
    env = {"PYTHONPATH": str(ROOT), "EXEAT_HOME": str(folder / "state")}
    # Compiling the policy takes more memory than a replay, and would hide any growth.
    output_of(
        [sys.executable, "-m", "exeat", "check", "GET", "https://api.test/repos"], env, folder
    )
    done = subprocess.run(
        [sys.executable, "-c", _REPLAY], env=env, cwd=folder, capture_output=True, text=True
    )
    *rows, kibibytes = done.stdout.splitlines() or [""]
    found = sum(json.loads(row)["count"] for row in rows)
    if done.returncode or found != len(range(0, count, CHANGED)):
        raise BenchError(f"the replay of {count} requests found {found} changes:\n{done.stderr}")
    return int(kibibytes) * 1024 / 10**6


def _configure(folder: Path, methods: list[str]) -> None:
    rule = {"host": "api.test", "methods": methods, "paths": ["/repos/**"]}
    config = {"version": 1, "project": "bench", "agents": {"lead": {"allow": [rule]}}}
    (folder / "exeat.yaml").write_text(json.dumps(config))


async def _fill(folder: Path, count: int) -> None:
    """With the sidecar's own writer: a decision and an outcome for each request."""
    home, config = folder / "state", load(folder / "exeat.yaml")
    async with LocalBroker(home, SecretStore({}, {})) as broker:
        for first in range(0, count, A_RUN):
            chain = mint(home, config.project, config.agents, "lead", f"task-{first}")
            recorder = broker.recorder(Context(chain, f"box-{first}", "bench", "", "namespace"))
            for n in range(first, min(first + A_RUN, count)):
                decision_id = recorder.decision(
                    code=None,
                    protocol="https",
                    method="GET" if n % CHANGED else "POST",
                    host="api.test",
                    port=443,
                    path=f"/repos/acme/app{n}/issues",  # no two fall in one group
                    detail={"rules": ["allow[0]", "allow[0]"]},
                )
                recorder.outcome(decision_id, status=200, bytes_sent=100, bytes_received=1000)
            await broker.flushed()
