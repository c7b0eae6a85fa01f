"""Several workers as one gateway: restarts, metrics, reloads and draining."""

import argparse
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from exeat.cli import serve
from policies.errors import ExeatError
from tests.support.gateway import Gateway, ask
from tests.support.programs import wait_until
from tests.support.upstream import reply
from tests.support.wire import Wire

pytestmark = pytest.mark.slow

ALLOWED = 'requests_total{decision="allow"}'


@pytest.fixture(scope="module")
def gateway(shared):
    with Gateway(shared.project, "--workers", 2) as served:
        yield served


def test_a_credential_outlives_every_worker_and_the_counts_do_too(scene, gateway):
    guest, before = scene.guest("writer"), gateway.workers

    def use():
        with ThreadPoolExecutor(8) as pool:
            token = guest.env["TOKEN"]
            answers = pool.map(lambda _: guest.get(gateway, scene.host, token=token), range(20))
            assert {each.status for each in answers} == {200}

    use()
    wait_until(lambda: gateway.metric(ALLOWED) == 20, "the sum of the workers' counts")
    assert len(before) == 2
    for pid in before:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: gateway.metric("gateway_worker_restarts_total") == 2, "both to be missed")
    use()
    wait_until(lambda: gateway.metric(ALLOWED) == 40, "counts that go on")
    wait_until(lambda: gateway.metric("gateway_workers") == 2, "two new workers")
    assert gateway.page("/readyz")[0] == 200
    assert {each["Authorization"] for each in scene.site.requests} == {f"Bearer {scene.real}"}


def test_a_secret_that_mints_is_refused_with_the_cause(scene, gateway):
    answer = scene.guest("minter").get(gateway, scene.host)
    assert (answer.status, "--workers 1" in answer.json()["hint"]) == (503, True)


def test_a_held_request_is_approved_from_outside_whichever_worker_has_it(scene, gateway):
    def waiting():
        return scene.project.exeat("approvals", "--format", "jsonl").stdout

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(scene.guest("asker").get, gateway, scene.host)
        case = json.loads(wait_until(waiting, "the request to be held"))
        assert scene.site.requests == []
        assert scene.project.exeat("approvals approve", case["id"]).returncode == 0
        assert answer.result().status == 200


def test_a_reload_reaches_every_worker_and_the_admin_port_stays_out_of_reach(scene, gateway):
    wait_until(lambda: gateway.metric("gateway_workers") == 2, "both workers")
    guest, admin = scene.guest("reader"), "{}:{}".format(*gateway.admin)
    assert guest.get(gateway, scene.host).status == 200
    agents = scene.config["agents"] | {"reader": {"allow": [scene.rule | {"host": admin}]}}
    scene.project.write(scene.config | {"agents": agents})
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for(lambda: gateway.log.count("reloaded") >= 2, "two reloads")
    assert {guest.get(gateway, scene.host).status for _ in range(10)} == {403}
    with Wire(guest.secured(gateway)) as wire:
        answer = ask(wire, f"GET http://{admin}/metrics", {"Host": admin} | guest.login)
    assert answer["Exeat-Denied"] == "self_dial"


def test_draining_finishes_what_is_open_and_leaves_a_whole_log(own):
    release = threading.Event()
    own.site.answer = lambda *_: release.wait(60) and reply(b"late")
    with (
        Gateway(own.project, "--workers", 2, "--drain", "60s") as gateway,
        ThreadPoolExecutor() as pool,
    ):
        answer = pool.submit(own.guest("writer").get, gateway, own.host)
        wait_until(lambda: own.site.requests, "the request")
        gateway.process.terminate()
        wait_until(lambda: gateway.page("/readyz")[0] == 503, "it to be unready")
        release.set()
        assert answer.result().body == b"late"
        assert gateway.process.wait(60) == 0
    assert own.project.exeat("audit verify").returncode == 0


def test_workers_do_not_outlive_the_supervisor(own):
    with Gateway(own.project) as gateway:
        [worker] = gateway.workers
        gateway.process.kill()

    def ended():
        try:
            return Path(f"/proc/{worker}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            return True

    wait_until(ended, "the worker to end")


def test_a_fault_at_start_is_told_once(own):
    own.project.write(own.config | {"gateway": {"tls": {"cert_file": "no", "key_file": "no"}}})
    done = own.project.exeat("serve", "--gateway", "--workers", 3)
    assert (done.returncode, done.stderr.count("gateway.tls needs")) == (2, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--gateway --agent writer", "takes no --agent"),
        ("--gateway --env-file x", "takes no --env-file"),
        ("--gateway --workers 0", "from 1 to"),
        ("--plain --env-file x", "add --gateway"),
        ("--unbound --task T --env-file x", "takes no --task"),
        ("--agent writer", "--env-file is required"),
    ],
)
def test_options_that_do_not_go_together(words, said):
    serve.add_arguments(parser := argparse.ArgumentParser(exit_on_error=False))
    with pytest.raises((ExeatError, argparse.ArgumentError), match=said):
        serve.run(parser.parse_args(words.split()))
