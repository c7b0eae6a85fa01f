"""Two replicas on Redis and PostgreSQL, with one collector that stalls and one that works."""

import json
import re
import threading

import pytest

from exeat.outlets import turns
from tests.support.collector import Collector
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.programs import wait_until
from tests.support.scribe import Scribe
from tests.support.stores import StoreServers


def gauge(replica, name, collector):
    line = rf'exeat_broker_collector_{name}{{collector="{collector}"}} (\S+)'
    found = re.search(line, replica.ask("GET", "/metrics").text)
    return found and float(found[1])


@pytest.mark.slow
def test_a_stalled_collector_holds_up_only_pruning(tmp_path, collector):
    released = threading.Event()
    with StoreServers() as servers, Collector() as slow:
        slow.judge = lambda records: not released.wait(120)
        collectors = {"good": {"url": collector.url}, "slow": {"url": slow.url, "timeout": "5m"}}
        config = TWO_TEAMS | {"stores": servers.section, "collectors": collectors}
        with InProcess(tmp_path, config) as first:
            wait_until(lambda: slow.requests and collector.taken, "the first replica to send")
            with first.replica() as second:
                scribe = Scribe(second.service.archive)
                for number in range(3):
                    scribe.request("web", path=f"/{number}", project="test")
                scribe.close()
                wait_until(lambda: len(collector.paths) == 3, "the good collector")
                for replica in (first, second):
                    wait_until(lambda it=replica: gauge(it, "waiting", "good") == 0, "its gauge")
                    wait_until(lambda it=replica: gauge(it, "lag_seconds", "slow"), "the lag")
                    assert replica.ask("GET", "/readyz").status == 200
                assert len(slow.requests) == 1

                def prune():
                    body = {"older_than": 0}
                    reply = second.ask("POST", "/v1/proof/prune", second.admin, body)
                    return json.loads(reply.text.splitlines()[-1])["tidied"]

                assert (prune()["pruned"], prune()["awaited_by"]) == (0, ["test/slow"])
                path, auditor = "/v1/collectors", second.token("auditor", teams=["web"])
                assert second.ask("GET", path, auditor).status == 403
                assert "slow" in second.exeat("audit forward", "--status").stdout

                first.stop()
                released.set()
                wait_until(lambda: len(slow.paths) == 3, "the second replica to take over")
                wait_until(lambda: prune()["pruned"], "pruning")
                assert collector.paths == ["/0", "/1", "/2"]

                second.reload(config | {"collectors": {"new": {"url": f"{collector.url}/new"}}})
                wait_until(lambda: collector.requests[-1].target == "/new", "the new collector")


def test_a_dead_replicas_turn_runs_out(machine, monkeypatch):
    dead, living = (turns.Lease(machine.stores.papers, "acme/siem") for _ in range(2))
    assert dead.take() and not living.take()
    living.give_up()
    assert not living.take()
    monkeypatch.setattr(turns, "LEASE_SECONDS", 0.05)
    assert dead.take()
    monkeypatch.setattr(turns, "LEASE_SECONDS", 60)
    wait_until(living.take, "the lease to run out")
    assert not dead.take()
