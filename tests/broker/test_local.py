"""Real processes on one folder: races, kill -9 and a disk that fills."""

import asyncio
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from broker.audit import audit_rows, journal_records
from broker.verify import verify
from policies.errors import Code, ExeatError, Refusal
from tests.support.brokers import (
    CHUNK,
    ROOT,
    balances,
    decide,
    family,
    open_broker,
    other_process,
    recorder_for,
    until,
)


@pytest.mark.slow
def test_processes_that_race_from_first_use_spend_a_budget_exactly(home):
    limit = 4000 * CHUNK
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        racers = [stack.enter_context(other_process(home, "race", name, limit)) for name in "abab"]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
        outputs = [pool.submit(racer.communicate, "go\n") for racer in racers]
        while not all(output.done() for output in outputs):
            report = verify(home)
            assert (report.problems, report.notes) == ([], [])
            time.sleep(0.05)
        assert [racer.returncode for racer in racers] == [0] * 4
    sent = [line for output in outputs for line in output.result()[0].split()]
    assert len(sent) * CHUNK == limit
    assert sorted(row.decision_id for row in audit_rows(home)) == sorted(sent)
    accounts = balances(home)
    assert (accounts["lead"].bytes_used, accounts["lead"].bytes_reserved) == (limit, 0)
    assert accounts["lead/a"].bytes_used + accounts["lead/b"].bytes_used == limit
    assert verify(home).ok


@pytest.mark.slow
async def test_kill_9_loses_no_record_and_forfeits_the_open_block(home):
    chance, sent = random.Random(1), set()
    for _ in range(5):
        with other_process(home, "work") as process:
            sent.add(process.stdout.readline().strip())
            stop = time.monotonic() + chance.uniform(0, 0.5)
            while time.monotonic() < stop:
                sent.add(process.stdout.readline().strip())
            process.kill()
            sent.update(process.stdout.read().split())
        assert verify(home).problems == []
    before = balances(home)["lead"]
    async with open_broker(home):
        pass
    assert balances(home)["lead"] == before
    assert sent <= {row.decision_id for row in audit_rows(home)}
    records = journal_records(home, "forfeit")
    forfeits = {each["lease"]: each for each in records if each["meter"] == "bytes"}.values()
    assert len(forfeits) == 5
    assert before.bytes_used == sum(each["reported"] + each["forfeited"] for each in forfeits)
    assert before.bytes_used >= len(sent) * CHUNK
    report = verify(home)
    assert report.ok
    assert len(report.notes) >= 5


async def fill_the_disk(disk):
    home = disk / "state"
    async with open_broker(home) as broker:
        chain = family(home)
        recorder, allowance = recorder_for(broker, chain), broker.allowance(chain)
        left = decide(recorder, "/left")
        await broker.flushed()
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(5_000_000))

        for _ in range(50):  # more than the last page holds, so the write is partial
            decide(recorder, "/refused")
        for waiting in (broker.flushed(), allowance.spend_waiting(1, 0)):
            with pytest.raises(Refusal) as caught:
                await waiting
            assert caught.value.code is Code.DISK_FULL
        recorder.outcome(left, status=200, bytes_sent=1, bytes_received=1)
        await asyncio.sleep(0.6)
        assert not broker.healthy()
        assert not broker.revoked(chain)

        (disk / "filler").unlink()
        await until(broker.healthy)
        await allowance.spend_waiting(5, 0)
        decide(recorder, "/after")
        await broker.flushed()
    assert [(row.path, row.code, row.status) for row in audit_rows(home)] == [
        ("/left", None, 200),
        *[("/refused", "disk_full", 503)] * 50,
        ("/after", None, None),
    ]
    assert (verify(home).problems, verify(home).notes) == ([], [])
    assert balances(home)["lead"].bytes_used == 5


@pytest.mark.slow
def test_a_full_disk_refuses_and_recovery_needs_no_restart(tmp_path):
    script = 'mount -t tmpfs -o size=4m small "$1" && PYTHONPATH=. exec "$2" "$3" "$1"'
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, sys.executable, __file__]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


async def test_a_home_that_cannot_be_used_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ExeatError, match="EXEAT_HOME"):
        async with open_broker(tmp_path / "file"):
            pass


if __name__ == "__main__":
    asyncio.run(fill_the_disk(Path(sys.argv[1])))
