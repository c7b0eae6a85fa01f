import asyncio
import json
import shutil
import threading
import time
from contextlib import closing
from email.utils import formatdate

import pytest

from broker.proof.archive import open_archive
from exeat.outlets import places
from exeat.trust import sandbox_may_write
from tests.support.ca import Ca
from tests.support.collector import Collector, partly
from tests.support.programs import free_port, wait_until
from tests.support.scribe import Scribe
from tests.support.serve import Running
from tests.support.upstream import hang_up, reply

PATHS = [f"/{number}" for number in range(10)]


def in_turn(*replies):
    ahead = list(replies)
    return lambda records: ahead.pop(0) if ahead else None


def status(machine):
    return json.loads(machine.forward("--status", "--format", "jsonl")[1])


def test_each_run_goes_on_from_the_last(machine):
    machine.configure(batch=4)
    machine.requests(*PATHS)
    machine.requests("/another-projects", project="other")
    assert status(machine)["waiting"] == 10 and status(machine)["lag_seconds"] > 3600
    assert machine.forward() == (0, "siem: sent 10 records\n")
    assert len(machine.collector.requests) == 3
    assert (status(machine)["waiting"], status(machine)["lag_seconds"]) == (0, 0)
    assert machine.forward() == (0, "siem: sent 0 records\n")
    machine.requests("/later")
    machine.forward()
    assert machine.collector.paths == [*PATHS, "/later"]
    assert machine.forward("siem", "--forget")[0] == 0
    assert machine.forward() == (0, "siem: sent 11 records\n")


def test_a_batch_is_at_most_a_mebibyte(machine):
    machine.configure(gzip=False)
    machine.requests(*PATHS, detail={"text": "x" * 200_000})
    machine.forward()
    assert machine.collector.paths == PATHS
    assert max(len(request.body) for request in machine.collector.requests) < 2**20


def test_an_open_request_is_sent_when_it_ends_or_is_lost(machine):
    scribe, taken = machine.scribe, machine.collector.taken
    slow, lost = scribe.decision(path="/slow"), scribe.decision(path="/lost")
    assert machine.forward() == (0, "siem: sent 0 records\n")
    scribe.outcome(slow)
    machine.forward()
    scribe.close("recovered")
    machine.forward()
    Scribe(machine.stores.archive, scribe.writer).outcome(lost)
    machine.forward()
    assert [(record["log.record.uid"], record["exeat.outcome"]) for record in taken] == [
        (slow, "complete"),
        (f"{lost}.unknown", "unknown"),
        (lost, "complete"),
    ]


def test_a_finding_is_sent_once_and_again_when_it_grows(machine):
    machine.configure(send="findings")
    machine.scribe.now = time.time() // 86_400 * 86_400
    (first,) = machine.requests("/", code="placeholder_misuse")
    machine.forward()
    machine.forward()
    machine.requests("/", code="placeholder_misuse")
    machine.forward()
    ids = [record["log.record.uid"] for record in machine.collector.taken]
    assert ids == [f"placeholder_misuse-{first}.1", f"placeholder_misuse-{first}.2"]


def test_a_busy_collector_is_offered_the_same_batch_again(machine):
    machine.collector.judge = in_turn(*(reply(status=code) for code in (429, 502, 503, 504)))
    machine.requests("/a")
    assert machine.forward()[0] == 0
    assert machine.collector.paths == ["/a"]
    assert len({request.body for request in machine.collector.requests}) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(machine, as_date):
    due = int(time.time()) + 2 if as_date else time.time() + 1
    after = formatdate(due, usegmt=True) if as_date else "1"
    machine.collector.judge = in_turn(reply(status=429, headers={"Retry-After": after}))
    machine.requests("/a")
    assert machine.forward()[0] == 0 and time.time() >= due


@pytest.mark.parametrize(
    "answer",
    [
        *(reply("no", status=code) for code in (401, 403, 404, 500)),
        reply(status=307, headers={"Location": "/elsewhere"}),
        reply("<p>Sign in", headers={"Content-Type": "text/html"}),
        reply(status=503, headers={"Retry-After": "600"}),
    ],
)
def test_another_failure_is_not_retried_and_loses_nothing(machine, answer):
    machine.collector.judge = in_turn(answer)
    machine.requests("/a")
    code, output = machine.forward()
    assert (code, len(machine.collector.requests)) == (1, 1) and "it answered" in output
    assert "it answered" in status(machine)["problem"]
    assert machine.forward() == (0, "siem: sent 1 record\n")
    assert not status(machine)["problem"]


@pytest.mark.parametrize("fault", ["dead", "stalled", "hangs up", "not HTTP"])
def test_a_collector_that_gives_no_answer_loses_nothing(machine, fault):
    machine.requests("/a")
    released = threading.Event()
    with Collector() as broken:
        broken.converse = {
            "stalled": lambda wire: released.wait(60),
            "not HTTP": lambda wire: wire.send(b"SSH-2.0\r\n\r\n"),
        }.get(fault, hang_up)
        port = free_port() if fault == "dead" else broken.port
        machine.configure(url=f"http://127.0.0.1:{port}/?key=hush", timeout="1s")
        code, output = machine.forward("--timeout", "0s")
        released.set()
    assert code == 1 and "then stopped" in output and "hush" not in output
    machine.configure()
    assert machine.forward() == (0, "siem: sent 1 record\n")


@pytest.mark.parametrize("code", [400, 413])
def test_a_poison_record_is_set_aside_and_the_rest_go(machine, code):
    collector = machine.collector
    collector.judge = lambda all: any(r["url.path"] == "/6" for r in all) and reply("bad", code)
    machine.requests(*PATHS)
    assert machine.forward() == (1, "siem: sent 9 records; 1 set aside\n")
    assert collector.paths == [path for path in PATHS if path != "/6"]
    assert len({request.body for request in collector.requests}) == len(collector.requests)
    assert machine.forward("--resend") == (1, "siem: sent 0 records; 1 set aside\n")
    machine.scribe.close()
    assert "Removed" in machine.exeat("audit prune", "--older-than", "0s")[1]
    collector.judge = in_turn()
    assert machine.forward("--resend") == (0, "siem: sent 1 record\n")
    assert sorted(collector.paths) == PATHS


def test_a_collector_that_rejects_everything_holds_the_cursor(machine, monkeypatch):
    monkeypatch.setattr(places, "MAX_ASIDE_BATCHES", 3)
    machine.collector.judge = lambda records: reply(status=400)
    machine.requests(*PATHS)
    code, output = machine.forward()
    assert code == 1 and "no more can be set aside" in output
    assert machine.forward("siem", "--discard") == (0, "siem: gave up on 3 records\n")
    machine.collector.judge = in_turn()
    assert machine.forward()[0] == 0 and machine.collector.paths == PATHS


def test_a_partial_success_is_kept_and_not_retried(machine, caplog):
    machine.configure(batch=5)
    machine.collector.judge = in_turn(partly(2, "too old"), partly(0, "mind the quota"))
    machine.requests(*PATHS)
    assert machine.forward() == (1, "siem: sent 8 records; 5 set aside\n")
    assert len(machine.collector.requests) == 2
    assert "too old" in caplog.text and "mind the quota" in caplog.text
    assert machine.forward("--resend")[0] == 0 and machine.collector.paths == PATHS[:5]


def test_a_rebuilt_index_loses_nothing_and_repeats_only_what_was_unsealed(machine):
    machine.requests("/sealed")
    machine.scribe.roll()
    machine.requests("/open")
    machine.stores.archive.record("revoke", {"by": "ops"})
    machine.forward()
    machine.requests("/unsent")
    machine.log.discard()
    machine.forward()
    assert machine.collector.paths == ["/sealed", "/open", "/open", "/unsent"]
    assert len({record["log.record.uid"] for record in machine.collector.taken}) == 4


def test_another_log_with_the_same_numbers_is_sent_whole(machine, tmp_path, monkeypatch):
    machine.requests("/old")
    machine.scribe.close()
    machine.forward()
    monkeypatch.setenv("EXEAT_HOME", str(home := tmp_path / "restored"))
    home.mkdir(0o700)
    for file in machine.project.home.glob("papers.db*"):
        shutil.copy(file, home)
    with closing(open_archive(home)) as archive:
        (scribe := Scribe(archive)).request(path="/new")
        scribe.close()
    machine.forward()
    assert machine.collector.paths == ["/old", "/new"]


async def test_a_follower_outlasts_an_outage_and_a_rebuild(machine):
    collector = machine.collector
    collector.judge = lambda records: reply(status=503)
    machine.requests("/a")
    following = asyncio.create_task(machine.forwarder().follow())
    try:
        await asyncio.to_thread(wait_until, lambda: len(collector.requests) > 2, "retries")
        code, output = await asyncio.to_thread(machine.forward)
        assert code == 1 and "another process" in output
        await asyncio.to_thread(machine.log.discard)
        machine.requests("/b")
        collector.judge = in_turn()
        await asyncio.to_thread(wait_until, lambda: "/b" in collector.paths, "the second")
    finally:
        following.cancel()
        await asyncio.wait([following])
    assert set(collector.paths) == {"/a", "/b"}


@pytest.mark.slow
def test_a_forwarder_killed_in_mid_batch_repeats_only_that_batch(machine):
    collector, project, killed = machine.collector, machine.project, threading.Event()
    collector.judge = lambda records: records[0]["url.path"] == "/4" and not killed.wait(60)
    machine.configure(batch=4)
    machine.requests(*PATHS)
    with Running(project, project.command("audit forward", "--follow")) as first:
        first.wait_for(lambda: len(collector.requests) == 2, "the second batch")
        first.process.kill()
    killed.set()
    with Running(project, project.command("audit forward", "--follow")) as second:
        second.wait_for(lambda: len(collector.paths) == 14, "the rest")
        assert second.stop() == 0
    assert sorted(collector.paths) == sorted(PATHS + PATHS[4:8])
    assert len({record["log.record.uid"] for record in collector.taken}) == 10


def test_pruning_waits_for_a_collector(machine):
    def prune():
        return machine.exeat("audit prune", "--older-than", "0s")[1]

    machine.requests("/a")
    machine.scribe.close()
    assert "Held back 1 segment: not yet forwarded to acme/siem" in prune()  # it has never run
    machine.forward()
    machine.scribe = Scribe(machine.stores.archive)
    machine.requests("/b")
    machine.scribe.close()
    machine.log.discard()
    output = prune()
    assert "Removed 4 records in 1 segment" in output and "Held back 1 segment" in output
    machine.configure(None, project="other")
    assert "not yet forwarded to acme/siem" in prune()
    machine.configure()
    machine.forward()
    assert "Removed 4 records in 1 segment" in prune()
    assert machine.collector.paths == ["/a", "/b"]


def test_pruning_trusts_no_cursor_of_an_earlier_index(machine):
    later = Scribe(machine.stores.archive)
    for path in PATHS:
        later.request(path=path)
    machine.forward()
    machine.requests("/unsent")  # which a rebuild numbers below the cursor
    machine.scribe.close()
    machine.log.discard()
    assert "Held back 1 segment" in machine.exeat("audit prune", "--older-than", "0s")[1]
    machine.forward()
    assert "/unsent" in machine.collector.paths


def test_pruning_waits_for_no_removed_collector_nor_for_other_projects_records(machine):
    machine.forward()
    machine.requests("/theirs", project="other")
    machine.scribe.roll()
    machine.requests("/ours")
    machine.scribe.close()
    assert "in 1 segment" in machine.exeat("audit prune", "--older-than", "0s")[1]
    machine.configure(None)
    assert "in 1 segment" in machine.exeat("audit prune", "--older-than", "0s")[1]


def test_the_token_goes_only_over_verified_tls_and_is_never_shown(machine, tmp_path):
    ca, token = Ca(tmp_path / "ca"), tmp_path / "token"
    token.write_text("first-token\n")
    machine.requests("/a")
    with Collector(ca.server_context("127.0.0.1")) as secure:
        settings = {"url": secure.url, "token": f"file:{token}", "headers": {"X-Tenant": "web"}}
        machine.configure(**settings)
        assert "certificate was refused" in machine.forward()[1] and not secure.requests
        machine.configure(**settings, ca_file=ca.file)
        secure.judge = in_turn(reply("first-token\x1b is wrong", 401))
        assert r"401 [the token]\x1b is wrong" in machine.forward()[1]
        token.write_text("second")
        machine.configure(**settings, ca_file=ca.file, token_header="X-Api-Key")
        assert machine.forward()[0] == 0
        first, second = secure.requests
    assert (first["Authorization"], first["X-Tenant"]) == ("Bearer first-token", "web")
    assert (second["Authorization"], second["X-Api-Key"]) == (None, "second")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"url": "http://otel.test"}, "plain http is for loopback"),
        ({"token": "hush"}, "env:NAME or file:PATH"),
        ({"headers": {"Authorization": "Bearer hush"}}, "out of the file"),
        ({"headers": {"Content-Length": "1"}}, "sets the header"),
        ({"headers": {"X-A": "a\r\nX-B: b"}}, "headers"),
        ({"send": []}, "send"),
        ({"name": None}, "names no collectors"),
    ],
)
def test_a_bad_collector_is_explained(machine, settings, problem):
    machine.configure(**settings)
    code, output = machine.forward("--status")
    assert code == 2 and problem in output and "hush" not in output


def test_a_file_that_a_sandbox_wrote_sends_nothing(machine):
    machine.requests("/a")
    with sandbox_may_write([machine.project.file.parent], machine.project.home):
        machine.configure("planted")
    code, output = machine.forward()
    assert code == 2 and "exeat trust" in output and not machine.collector.requests
