import asyncio
import hmac
import json
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import ValidationError

from broker.approvals import Case, approve, deny, file_case, list_cases
from broker.approvals_config import ApprovalsConfig
from broker.audit import journal_records
from broker.interface import Approval, Context, Petition
from broker.local import LocalBroker
from broker.revocations import revoke, unrevoke
from broker.writers import Writer
from policies.errors import Code, ExeatError, Refusal
from tests.support.brokers import Clock, family, open_broker, until
from tests.support.upstream import Upstream, reply
from tokenizer.config import SecretConfig
from tokenizer.store import SecretStore

KEY = "a-key-to-sign-with"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def petition(home, name="a", sandbox="box", project="acme", **changes):
    usual = Petition(
        context=Context(family(home, name, project=project), sandbox, "launcher", "r", "namespace"),
        summary="POST api.test/pay",
        method="POST",
        url="https://api.test:443/pay?to=HUSH-QUERY",
        secrets=("bank",),
        asks=("a rule",),
        body=b"HUSH-BODY" * 2000,
        body_is_whole=True,
        likeness="pay",
    )
    return replace(usual, **changes)


async def held(broker, home, **changes):
    """The task that waits, and its id."""
    before = {case.id for case in list_cases(home)}
    task = asyncio.create_task(broker.approval(petition(home, **changes)))
    await until(lambda: {case.id for case in list_cases(home)} - before)
    return task, ({case.id for case in list_cases(home)} - before).pop()


async def refused(waiting):
    with pytest.raises(Refusal) as caught:
        await waiting
    return caught.value


def on_disk(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


async def test_once_means_that_request_and_no_twin(home):
    async with open_broker(home) as broker:
        (first, first_id), (twin, twin_id) = await held(broker, home), await held(broker, home)
        approve(home, first_id, by="ops")
        with pytest.raises(ExeatError, match="is waiting"):
            deny(home, first_id, by="late")
        assert await first == Approval(first_id, "ops")
        deny(home, twin_id, by="sec", reason="use a\npull request")
        refusal = await refused(twin)
    assert refusal.reason == "a person denied this request: use a pull request"
    assert refusal.answer.by == "sec"
    answers = [(each["type"], each["by"]) for each in journal_records(home, "approve", "deny")]
    assert answers == [("approve", "ops"), ("deny", "sec")]


async def test_for_a_time_covers_that_agent_and_likeness_until_then(home):
    clock = Clock(time.time())
    async with open_broker(home, clock=clock) as broker:
        (first, case_id), (twin, _) = await held(broker, home), await held(broker, home)
        approve(home, case_id, by="ops", seconds=600)
        assert await first == await twin == Approval(case_id, "ops")
    async with open_broker(home, clock=clock) as broker:
        assert await broker.approval(petition(home, sandbox="later")) == Approval(case_id, "ops")
        for other in ({"name": "b"}, {"name": "lead"}, {"project": "x"}, {"likeness": "other"}):
            (await held(broker, home, **other))[0].cancel()
        clock.now += 700
        (await held(broker, home))[0].cancel()


@pytest.mark.parametrize("ending", ["deny", "revoke"])
async def test_an_approval_for_a_time_can_be_ended_with_no_sidecar_running(home, ending):
    async with open_broker(home) as broker:
        task, case_id = await held(broker, home)
        approve(home, case_id, by="ops", seconds=600)
        await task
    revoke(home, "acme", "lead/b", by="ops")
    assert [case.state for case in list_cases(home)] == ["approved"]
    if ending == "deny":
        deny(home, case_id, by="ops")
    else:
        revoke(home, "acme", "lead", by="ops")
        unrevoke(home, "acme", "lead", by="ops")
    assert list_cases(home) == []


async def test_the_query_and_the_body_leave_the_disk_with_the_answer(home):
    async with open_broker(home) as broker:
        task, case_id = await held(broker, home)
        assert b"HUSH-BODY" in on_disk(home)
        approve(home, case_id, by="ops", seconds=600)
        assert b"HUSH" not in on_disk(home)
        await task
        task, _ = await held(broker, home, likeness="withdrawn")
        task.cancel()
        await until(lambda: len(list_cases(home)) == 1)
        assert b"HUSH" not in on_disk(home)


async def test_silence_denies_by_the_timeout_in_force(home):
    async with open_broker(home) as broker:
        broker.reconfigure(ApprovalsConfig(timeout=1))
        task, case_id = await held(broker, home)
        assert (await refused(task)).code is Code.APPROVAL_TIMEOUT
        with pytest.raises(ExeatError, match="is waiting"):
            approve(home, case_id, by="ops")


async def test_a_sandbox_has_only_so_many_waiting(home):
    async with open_broker(home, approvals=ApprovalsConfig(max_pending=2)) as broker:
        tasks = [(await held(broker, home, name=name))[0] for name in "ab"]
        assert (await refused(broker.approval(petition(home)))).code is Code.RATE_LIMITED
        tasks.append((await held(broker, home, sandbox="another"))[0])
        for task in tasks:
            task.cancel()


async def test_what_a_dead_sidecar_held_is_cleared_away(home):
    with closing(Writer(home)) as writer:
        file_case(home, Case.of(petition(home, url="\udcff"), "id", writer.id, time.time(), 60), 1)
        assert len(list_cases(home)) == 1
    async with open_broker(home):
        await until(lambda: b"HUSH" not in (home / "approvals.db").read_bytes())


async def test_a_yes_that_cannot_be_recorded_is_not_given_but_a_no_is(home, monkeypatch):
    def broken(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("broker.approvals.record_act", broken)
    async with open_broker(home) as broker:
        task, case_id = await held(broker, home)
        with pytest.raises(ExeatError, match="cannot approve"):
            approve(home, case_id, by="ops")
        with pytest.raises(ExeatError, match="is now denied"):
            deny(home, case_id, by="ops")
        assert (await refused(task)).code is Code.APPROVAL_DENIED


async def test_a_store_that_is_lost_newer_or_damaged_refuses(home):
    async with asyncio.timeout(20), open_broker(home) as broker:
        task, _ = await held(broker, home)
        (home / "approvals.db").unlink()
        assert (await refused(task)).code is Code.APPROVALS_FAILED
        with closing(sqlite3.connect(home / "approvals.db")) as db:
            db.execute("PRAGMA user_version = 99")
        assert (await refused(broker.approval(petition(home)))).hint == "upgrade exeat"
        (home / "approvals.db").write_text("not a database" * 100)
        assert (await refused(broker.approval(petition(home)))).code is Code.APPROVALS_FAILED


def with_webhook(home, receiver, secret="hook"):
    source = SecretConfig(source="env:KEY", env="HOOK", hosts="hooks.test")
    webhook = {"url": f"http://127.0.0.1:{receiver.port}/T0KEN", "secret": secret}
    store = SecretStore({"hook": source}, {"KEY": KEY})
    return LocalBroker(home, store, approvals=ApprovalsConfig(webhook=webhook))


async def test_the_webhook_is_signed_says_little_and_delays_nothing(home):
    release = threading.Event()
    with Upstream() as receiver:
        receiver.answer = lambda *_: release.wait(30) and None
        async with with_webhook(home, receiver) as broker:
            task, case_id = await held(broker, home, summary="<!channel>")
            await until(lambda: receiver.requests and receiver.requests[0].complete)
            approve(home, case_id, by="ops")
            await asyncio.wait_for(task, 5)
        release.set()
        [call], heard = receiver.requests, receiver.received
    when, digest = (part.partition("=")[2] for part in call["Exeat-Signature"].split(","))
    assert hmac.digest(KEY.encode(), f"{when}.".encode() + call.body, "sha256").hex() == digest
    event = json.loads(call.body)
    assert (event["id"], event["url"]) == (case_id, "https://api.test:443/pay")
    assert "<" not in event["text"]
    assert b"HUSH" not in heard and KEY.encode() not in heard


@pytest.mark.parametrize(("secret", "why"), [("hook", "answered 302"), ("gone", "can't be signed")])
async def test_a_webhook_that_fails_is_logged_and_decides_nothing(home, caplog, secret, why):
    with Upstream() as receiver:
        receiver.answer = reply(status=302, headers={"Location": "/elsewhere"})
        async with with_webhook(home, receiver, secret) as broker:
            task, _ = await held(broker, home)
            await until(lambda: why in caplog.text)
            assert not task.done()
            task.cancel()
        assert len(receiver.requests) == (secret == "hook")
    assert "T0KEN" not in caplog.text


async def test_asking_and_hanging_up_does_not_flood_people(home, caplog, monkeypatch):
    monkeypatch.setattr("broker.webhook.NOTICES_A_MINUTE", 2)
    async with open_broker(home, clock=Clock(time.time())) as broker:
        for _ in range(5):
            task, _ = await held(broker, home)
            await asyncio.sleep(0.05)
            task.cancel()
    assert caplog.text.count("waits for approval") == 2


@pytest.mark.parametrize(
    "url", ["file:///T0KEN", "hooks.test/T0KEN", "https://a:T0KEN@h.test", "https://h.test:T0KEN"]
)
def test_a_bad_webhook_is_refused(url):
    with pytest.raises(ValidationError, match="URL"):
        ApprovalsConfig(webhook=url)
