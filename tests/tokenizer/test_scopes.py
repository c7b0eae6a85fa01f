"""Values that are derived, or that belong to some holders and not to all."""

import asyncio
import threading

import pytest

from policies.errors import Code, Refusal
from tokenizer import catalogue
from tokenizer.config import SecretConfig
from tokenizer.context import Holder
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.minting import MAX_MINTED, Mint, Minting
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret
from tokenizer.sources import Source
from tokenizer.store import SecretStore

KEYS = {"source": "env:REAL", "env": "TOKEN", "hosts": "api.test", "refresh": "1h"}
ENVIRON = {"REAL": "the-long-lived-key"}


def holder(path):
    return Holder("sandbox", "local", "test", path, path, (object(),), frozenset({"a"}))


class PerAgent(SecretConfig):
    def scope(self, holder):
        return holder.assigned

    def derive(self, material, context):
        return Material(f"token-of-{context.holder.assigned}".encode())


async def test_holders_share_a_value_only_within_a_scope():
    store = SecretStore({"a": PerAgent(**KEYS)}, ENVIRON)
    lead, twin, other = holder("lead"), holder("lead"), holder("other")

    assert await store.get("a", lead) is await store.get("a", twin)
    assert store.cached("a", other) is store.cached("a") is None
    assert (await store.get("a", other)).reveal() == b"token-of-other"
    assert set(store.scrubber.scrub(b"token-of-lead token-of-other the-long-lived-key")) == {*b"* "}
    with pytest.raises(Refusal, match="no agent is named"):
        await store.get("a")


async def test_a_source_is_closed_when_its_last_holder_is_released(monkeypatch):
    closed = threading.Event()

    class Lease(Source):
        def read(self):
            return Material(b"a-leased-value")

        def close(self):
            closed.set()

    monkeypatch.setattr("tokenizer.sources.source_named", lambda _: Lease)
    store = SecretStore({"a": PerAgent(**KEYS)}, ENVIRON)
    lead, twin = holder("lead"), holder("lead")
    await asyncio.gather(store.get("a", lead), store.get("a", twin))

    store.release(lead)
    assert store.cached("a", twin)
    with pytest.raises(Refusal, match="has been ended"):
        await store.get("a", lead)
    assert not closed.is_set()
    store.release(twin)
    assert closed.wait(10)


async def test_a_derived_token_outlasts_an_outage_but_not_its_lifetime():
    now, calls = 0, []

    class Brief(SecretConfig):
        def derive(self, material, context):
            calls.append(context.previous)
            if len(calls) > 1:
                raise Refusal(Code.UPSTREAM_UNREACHABLE, "it is down")
            return Material(b"a-short-lived-token", lifetime=0.2)

    store = SecretStore({"a": Brief(**KEYS)}, ENVIRON, clock=lambda: now)
    token = await store.get("a")
    now = 0.15
    async with asyncio.timeout(10):
        while len(calls) < 2:
            await asyncio.sleep(0.02)
    await asyncio.sleep(0.05)

    assert calls[1].value == b"a-short-lived-token"
    assert store.cached("a") is token
    now = 0.19
    with pytest.raises(Refusal, match="it is down"):
        await store.get("a")


async def test_requests_do_not_each_retry_a_refused_login():
    now, calls = 0, []

    class Refused(SecretConfig):
        def derive(self, material, context):
            calls.append(now)
            raise Refusal(Code.SECRET_UNAVAILABLE, "invalid_client")

    store = SecretStore({"a": Refused(**KEYS)}, ENVIRON, clock=lambda: now)
    for moment in (0, 0.1, 0.9, 1, 1.5):
        now = moment
        with pytest.raises(Refusal, match="invalid_client"):
            await store.get("a")
    assert calls == [0, 1]


async def test_a_source_that_names_its_hosts_bounds_the_token_endpoint(monkeypatch):
    class Bounded(Source):
        def read(self):
            return Material(b"the-long-lived-key", hosts=("login.test",))

    class Exchanged(SecretConfig):
        url: str

        def derive(self, material, context):
            return Material(context.post(self.url, {}, material.value)[1])

    async def endpoint(url, headers, body):
        return 200, b"a-short-lived-token"

    monkeypatch.setattr("tokenizer.sources.source_named", lambda _: Bounded)
    urls = {"a": "https://login.test/token", "b": "https://other.test/token"}
    store = SecretStore({name: Exchanged(**KEYS, url=url) for name, url in urls.items()}, {})
    store.post = endpoint

    assert (await store.get("a")).reveal() == b"a-short-lived-token"
    with pytest.raises(Refusal, match="not sealed for its token endpoint"):
        await store.get("b")


def test_an_agent_keeps_only_its_latest_minted_tokens():
    mint, parent = Mint(Scrubber()), Secret("a", b"the-long-lived-key")
    first, *rest = [mint.keep(parent, "token", f"minted-{n:05}") for n in range(MAX_MINTED + 1)]
    assert first not in rest
    assert [placeholder.decode() for placeholder in mint.tokens] == rest


@pytest.mark.parametrize(
    "body",
    [
        b'a&access_token=&({"access_token": "a-real-minted-token"})',  # the agent chose a callback
        b'[{"access_token": "a-real-minted-token"}]',
        b'{"envelope": {"access_token": "a-real-minted-token"}}',
        "<access_token>a-real-minted-token</access_token>".encode("utf-16"),
    ],
)
async def test_a_minted_token_cannot_be_had_by_asking_for_it_wrapped(body):
    draft = Draft("POST", None, b"/", None, [], 0, None)
    await Minting(Mint(Scrubber()), ("access_token",)).apply(Secret("a", b"the-key-"), draft)
    with pytest.raises(Refusal, match="may hold a new token"):
        draft.reply_edits[0](200, body)


@pytest.mark.parametrize("released", [False, True])
async def test_settling_waits_for_a_token_that_is_on_its_way(released):
    asked, saved = asyncio.Event(), []

    class Rotating(PerAgent):
        def derive(self, material, context):
            saved.append(context.post("https://login.test", {}, b"")[1])
            return Material(saved[0])

    async def endpoint(url, headers, body):
        asked.set()
        await asyncio.sleep(0.1)
        return 200, b"the-next-token"

    store, lead = SecretStore({"a": Rotating(**KEYS)}, ENVIRON), holder("lead")
    store.post = endpoint
    getting = asyncio.create_task(store.get("a", lead))
    await asked.wait()
    getting.cancel()
    if released:
        store.release(lead)
    await store.settle()
    assert saved == [b"the-next-token"]


@pytest.mark.parametrize("name", catalogue.KINDS)
def test_each_listed_kind_exists(name):
    assert issubclass(catalogue.kind_named(name), SecretConfig)
