import asyncio
import json
import secrets
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from broker.interface import Context
from broker.proof.intake import receive
from broker.recorder import Recorders
from broker.remote.shipper import Shipper
from broker.verify import verify_archive
from policies.errors import Code, ExeatError, Refusal
from sidecar.nobody import nobody
from tests.support.archives import kinds, paths, stored
from tests.support.brokers import decide, family, until

pytestmark = pytest.mark.parametrize("postgres", ["files"], indirect=True)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr("broker.remote.shipper.TICK", 0.01)
    monkeypatch.setattr("broker.remote.shipper.SHIP_SECONDS", 0.01)


class Host:
    """A sidecar's machine, and its line to the broker."""

    def __init__(self, folder, archive, chain):
        self.folder, self.archive, self.chain = folder, archive, chain
        self.away = False
        self.loses_replies = 0  # one in this many
        self._sent = 0

    async def send(self, shipment):
        if self.away:
            raise ExeatError("the broker is away")
        receipt = await asyncio.to_thread(receive, self.archive, "ci", shipment)
        self._sent += 1
        if self.loses_replies and self._sent % self.loses_replies == 0:
            raise ConnectionResetError
        return receipt

    @asynccontextmanager
    async def sidecar(self, identity="ci", **options):
        writer, clock = secrets.token_hex(8), self.archive.clock
        async with Shipper(self.folder, identity, writer, self.send, clock=clock, **options) as it:
            self.recorders = Recorders(it.journal, writer, clock)
            self.recorder = self.recorder_for(self.chain)
            yield it

    def recorder_for(self, chain):
        return self.recorders.recorder(Context(chain, "box", "ops", "rev", "namespace"))

    async def requests(self, shipper, names):
        for name in names:
            self.recorder.outcome(
                decide(self.recorder, name), status=200, bytes_sent=1, bytes_received=2
            )
            await shipper.journal.flushed()
            await shipper.journal.checkpoint()

    def spooled(self):
        return list(self.folder.glob("spool/*/*/*.jsonl"))


@pytest.fixture
def host(tmp_path, archive, home):
    archive.entitle("ci", "local", "acme", "lead")
    return Host(tmp_path / "host", archive, family(home, "a"))


def names(count):
    return [f"/{number}" for number in range(count)]


async def test_a_journal_is_registered_first_and_is_all_shipped_at_exit(host, archive, monkeypatch):
    monkeypatch.setattr("broker.remote.shipper.SHIP_SECONDS", 1000)
    monkeypatch.setattr("broker.proof.spool.BATCH", 700)  # shorter than a context
    async with host.sidecar() as shipper:
        assert [entry.sidecar for entry in archive.segments()] == ["ci"]
        await host.requests(shipper, names(9))
        decide(host.recorder_for(nobody("acme")), "/nobody", Code.NOT_BOUND)
        decide(host.recorder, "/\ud800", detail={"big": 2**70, "text": "x" * 9000})
    report = verify_archive(archive)
    assert (report.problems, report.notes) == ([], [])
    assert paths(archive) == [*names(9), "/nobody", "/\\ud800"]
    assert list(host.folder.glob("spool/*/*")) == []


async def test_no_journal_no_start(host):
    host.away = True
    with pytest.raises(ExeatError, match="away"):
        async with host.sidecar():
            pytest.fail("it started")


async def test_rolls_outages_and_lost_replies_leave_no_gap_or_duplicate(host, archive):
    async with host.sidecar(segment_size=4000) as shipper:
        host.away = True
        await host.requests(shipper, names(60)[:30])
        assert (len(host.spooled()) > 3, paths(archive)) == (True, [])
        host.away, host.loses_replies = False, 2
        await host.requests(shipper, names(60)[30:])
        await until(lambda: len(host.spooled()) == 1)
    report = verify_archive(archive)
    assert (paths(archive), report.problems, report.notes) == (names(60), [], [])


async def test_acknowledged_means_that_the_broker_has_it(host, archive, monkeypatch):
    monkeypatch.setattr("broker.remote.shipper.SHIP_SECONDS", 1000)

    async def request(shipper, path):
        decide(host.recorder, path)
        await shipper.acknowledged()
        assert path in paths(archive)

    async with host.sidecar(segment_size=4000) as shipper:
        for batch in range(5):
            await asyncio.gather(*(request(shipper, f"/{batch}{each}") for each in names(8)))
        host.away = True
        with monkeypatch.context() as patch, pytest.raises(Refusal, match="has not taken"):
            patch.setattr("broker.remote.shipper.PATIENCE", 0.05)
            await request(shipper, "/late")
        host.away = False


async def test_a_full_spool_refuses_until_the_broker_is_back(host, archive):
    async with host.sidecar(limit=5000) as shipper:
        host.away = True
        with pytest.raises(Refusal, match="spool is full"):
            await host.requests(shipper, names(100))
        assert not shipper.healthy
        host.away = False
        await until(lambda: shipper.journal._sync_fault is None)
        await host.requests(shipper, ["/again"])
    *_, refused, again = stored(archive, "decision")
    assert (refused["code"], again["path"], again["code"]) == ("journal_failed", "/again", None)


@pytest.mark.parametrize("fault", ["another agent", "the spool is removed"])
async def test_a_journal_that_cannot_be_shipped_refuses_everything(host, home, fault):
    async with host.sidecar() as shipper:
        if fault == "another agent":
            decide(host.recorder_for(family(home, project="other")))
        else:
            decide(host.recorder)
            host.spooled()[0].unlink()
        with pytest.raises(Refusal):
            await shipper.acknowledged()
        with pytest.raises(Refusal, match="rejected"):
            await host.requests(shipper, names(3))


@pytest.mark.parametrize("crashed", [False, True])
async def test_a_successor_ships_what_was_left(host, archive, clock, monkeypatch, crashed):
    with monkeypatch.context() as patch:
        async with host.sidecar(segment_size=4000) as shipper:
            await host.requests(shipper, names(20)[:2])
            await shipper.acknowledged()
            host.away = True
            await host.requests(shipper, names(20)[2:])
            patch.setattr("broker.remote.shipper.PATIENCE", 0.05)
    if crashed:
        last = max(host.spooled())
        last.with_name("closed").unlink()
        last.write_bytes(last.read_bytes() + b'{"type":"dec')
    clock.now += 121
    host.away = False
    async with host.sidecar("another identity"):
        pass
    assert kinds(verify_archive(archive).notes) == [("abandoned", None)]
    async with host.sidecar():
        pass
    report = verify_archive(archive)
    assert (paths(archive), report.problems, host.spooled()) == (names(20), [], [])
    assert kinds(report.notes) == [("crashed", None)] * crashed


async def test_a_living_writers_spool_is_left_alone_and_an_idle_one_is_heard(host, archive, clock):
    async with host.sidecar():
        async with host.sidecar():
            pass
        clock.now += 1000
        await until(lambda: archive.is_running(archive.segment(1)))
        assert len(host.spooled()) == 1


async def test_a_broker_restored_from_a_backup_is_sent_the_rest_again(host, archive, meddler):
    async with host.sidecar() as shipper:
        backup = archive.segment(1)
        await host.requests(shipper, ["/0"])
        await shipper.acknowledged()
        meddler.set_head(1, backup.token)
        await host.requests(shipper, ["/1"])
    assert (paths(archive), verify_archive(archive).problems) == (names(2), [])


async def test_nothing_that_an_agent_sends_gets_a_journal_rejected(host, archive):
    secret = SimpleNamespace(name="key", source="env:K", version=None)
    texts = ["", "\0\n\u2028", "\udcff", '","hash":"' + "0" * 64 + '"}', "é" * 70_000]
    values = [float("nan"), 1e300, -(2**70), b"\xff", {1: 2}, {"hash": 1}]
    values += [json.loads("[" * depth + "]" * depth) for depth in range(250, 258)]
    async with host.sidecar() as shipper:
        for text in texts:
            decide(host.recorder, text, method=text, host=text, query=[text] * 40)
        for value in values:
            decide(host.recorder, detail={"value": value})
        decide(host.recorder, secrets=[secret] * 400)
        for _ in range(1100):
            decide(host.recorder, code=Code.NOT_ALLOWED)
        host.recorders.write_counts()
        await shipper.acknowledged()
    assert len(stored(archive, "count")) == 1
