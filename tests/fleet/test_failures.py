"""What a fleet promises, judged by what the upstream received."""

import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.fleet.rig import CAP, PATIENCE, loads
from tests.support.joined import REAL, Switchboard
from tests.support.programs import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

UPLOAD = 20_000
OFFLINE = 4  # seconds
OUTAGE = 1.5  # seconds: longer than between reports, and between shipments


@pytest.fixture(scope="module")
def spent(rig):
    """One of eight sidecars that have raced to the end of their parent's budget."""
    racers = rig.sidecars("racer", *(f"task-{number}" for number in range(8)))
    with loads(racers * 2, "/race", size=UPLOAD) as running:
        for load in running:
            load.await_more(1, "budget_spent")
    for racer in racers[1:]:
        racer.served.process.terminate()
    for racer in racers[1:]:
        assert racer.served.process.wait(60) == 0
    racers[0].until("budget_spent", "/race/0/last", UPLOAD)
    return racers[0]


@pytest.fixture(scope="module")
def revoked(rig):
    [sandbox] = rig.sidecars("lead", "revoked")
    assert sandbox.ask("/before") == "ok"
    rig.exeat("revoke", "--agent", "lead", "--task", "revoked")
    sandbox.until("chain_revoked")
    return sandbox


def test_eight_sidecars_that_race_on_one_budget_never_overdraw_it(rig, spent):
    wires = [bytes(wire.received) for wire in rig.api.connections]
    received = sum(len(data) for data in wires if data.startswith(b"POST /race/"))
    assert CAP - 16 * UPLOAD < received <= CAP
    assert {int(path.split("/")[2]) % 8 for path in rig.seen("/race/")} == set(range(8))
    wait_until(lambda: rig.account("racer")["bytes_sent_used"] >= received, "the last report")
    assert rig.account("racer")["bytes_sent_used"] <= CAP


def test_a_revocation_ends_streams_at_once_or_by_the_offline_deadline(rig):
    [connected] = rig.sidecars("lead", "doomed")
    with Switchboard(rig.fleet.url) as board:
        rig.fleet.reload(rig.config | {"service": {"offline": OFFLINE}})
        try:
            [cut_off] = rig.sidecars("lead", "doomed", url=board.url)
        finally:
            rig.fleet.reload(rig.config)
        cut_off.until("ok")
        near, far = connected.stream(), cut_off.stream()
        board.passing.clear()
        deadline = time.monotonic() + OFFLINE
        rig.exeat("revoke", "--agent", "lead", "--task", "doomed")
        assert near.wait(10)
        assert connected.ask("/after") == "chain_revoked"
        assert far.wait(deadline + 10 - time.monotonic())
        assert cut_off.ask("/after") == "broker_unreachable"
        board.hang_up()
        board.passing.set()
        cut_off.until("chain_revoked", "/after")
        assert (connected.served.stop(), cut_off.served.stop()) == (0, 0)
    assert rig.seen("/after") == []


@contextmanager
def killed(rig, victim):
    if victim == "postgres":
        server, kill = rig.servers.postgres, rig.kill_postgres
    else:
        server = rig.servers.redis if victim == "redis" else rig.replicas[int(victim[-1])]
        kill = server.kill
    kill()
    try:
        yield
    finally:
        server.start()  # Redis saves nothing, so it comes back empty


@pytest.mark.parametrize(
    "victims",
    [("replica-0", "replica-1"), ("redis",), ("postgres",)],
    ids=["replicas", "redis", "postgres"],
)
def test_killing_under_load_loses_no_record_and_opens_nothing(
    rig, workers, spent, revoked, victims
):
    prefix, before = f"/load/{victims[0]}", rig.account("lead")["requests_used"]
    with ExitStack() as stack:
        busy = stack.enter_context(loads(workers * 2, prefix, size=1000, pause=0.005))
        probes = {
            code: stack.enter_context(loads([sandbox], path, size=UPLOAD, pause=0.1))[0]
            for code, sandbox, path in (
                ("denied_by_rule", workers[0], "/denied"),
                ("chain_revoked", revoked, "/revoked"),
                ("budget_spent", spent, "/spent"),
            )
        }
        for victim in victims:
            busy[0].await_more(50, "ok")
            with killed(rig, victim):
                time.sleep(OUTAGE)
                if victim.startswith("replica"):
                    busy[0].await_more(50, "ok")
                for probe in probes.values():
                    probe.await_more(1)
            rig.await_ready()
        reported = rig.account("lead")["requests_used"]
        wait_until(lambda: rig.account("lead")["requests_used"] > reported, "a report", PATIENCE)
        for load in busy:
            load.await_more(20, "ok")
        for code, probe in probes.items():
            probe.await_more(3, code)

    assert rig.seen("/denied") + rig.seen("/revoked") + rig.seen("/spent") == []
    answers = {path: answer for load in busy for path, answer in load.answers.items()}
    if victims[0].startswith("replica"):
        assert set(answers.values()) == {"ok"}
    seen = rig.seen(prefix)
    assert seen == sorted(path for path, answer in answers.items() if answer == "ok")
    assert rig.logged(prefix, seen) == seen
    wait_until(lambda: rig.account("lead")["requests_used"] >= before + len(seen), "the charge")
    assert rig.account("racer")["bytes_sent_used"] > CAP - 16 * UPLOAD
    rig.exeat("audit verify")
    rig.exeat("audit reconcile")


def test_no_sidecar_has_vaults_token_in_its_environment_or_files(rig, workers):
    assert workers[0].ask("/swapped") == "ok"
    assert rig.api.requests[-1]["Authorization"] == f"Bearer {REAL}"
    for served in rig.started:
        texts = [str(served.project.env).encode()]
        for path in served.project.folder.rglob("*"):
            with suppress(FileNotFoundError, IsADirectoryError):
                texts.append(path.read_bytes())
        assert len(texts) > 5
        for secret in (rig.vault_token, rig.vault.token, rig.vault.address, REAL):
            assert not any(secret.encode() in text for text in texts)


def test_no_sidecar_has_a_credential_of_the_brokers_in_its_memory(rig, workers):
    assert workers[0].ask("/swapped") == "ok"
    process, found = Path(f"/proc/{workers[0].served.process.pid}"), set()
    theirs = [(rig.servers.folder / name).read_text() for name in ("redis", "postgres")]
    try:
        memory = (process / "mem").open("rb", buffering=0)
    except PermissionError:
        pytest.skip("a sidecar's memory is closed to all but root")
    with memory:
        for line in (process / "maps").read_text().splitlines():
            span, rights, *_ = line.split()
            start, end = (int(each, 16) for each in span.split("-"))
            if rights.startswith("rw"):
                with suppress(OSError):  # unmapped meanwhile
                    memory.seek(start)
                    data = memory.read(end - start)
                    sought = (REAL, rig.vault_token, rig.vault.token, *theirs)
                    found |= {each for each in sought if each.encode() in data}
    assert found == {REAL}
