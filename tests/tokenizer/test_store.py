import asyncio
import os
import subprocess
import sys
import threading

import pytest

from policies.errors import Code, Refusal
from tokenizer.config import SecretConfig
from tokenizer.sources import FileSource
from tokenizer.store import IDLE_SECONDS, SecretStore


def configs(**sources):
    return {
        name: SecretConfig(source=source, env=name, hosts="api.test", refresh="1s")
        for name, source in sources.items()
    }


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "token"
    path.write_text("the-first-value\n")
    return path


@pytest.fixture
def stuck(monkeypatch):
    """File reads hang, as on a dead network mount, until `stuck.set()`."""
    release, read = threading.Event(), FileSource.read
    release.reads = 0

    def hang(source):
        release.reads += 1
        release.wait()
        return read(source)

    monkeypatch.setattr(FileSource, "read", hang)
    yield release
    release.set()


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_value_is_read_once_and_the_scrubber_knows_it():
    store = SecretStore(configs(a="env:REAL"), {"REAL": "the-first-value"})
    assert store.cached("a") is None

    secret = await store.get("a")

    assert (secret.reveal(), secret.source, secret.version) == (b"the-first-value", "env:REAL", "1")
    assert store.cached("a") is secret
    assert store.scrubber.scrub(b"<the-first-value>") == b"<***************>"


async def test_a_file_loses_its_byte_order_mark_and_final_newline(file):
    file.write_bytes(b"\xef\xbb\xbfsaved-by-notepad\r\n")
    secret = await SecretStore(configs(a=f"file:{file}"), {}).get("a")
    assert secret.reveal() == b"saved-by-notepad"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("env:MISSING", "not set"),
        ("file:{}/missing", "No such file"),
        ("file:{}", "directory"),
        ("file:{}/pipe", "not a regular file"),
        ("file:{}/huge", "longer than"),
        ("vault:secret/a#token", "VAULT_ADDR is not set"),
    ],
)
async def test_a_fault_is_named_without_telling_the_agent_where(tmp_path, source, message):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "huge").write_bytes(b"x" * 100_000)
    with pytest.raises(Refusal, match=f"secret a is unavailable: .*{message}") as refusal:
        await SecretStore(configs(a=source.format(tmp_path)), {}).get("a")
    assert refusal.value.code is Code.SECRET_UNAVAILABLE
    assert str(tmp_path) not in str(refusal.value)


async def test_an_unexpected_error_is_not_quoted(file, monkeypatch):
    monkeypatch.setattr(FileSource, "read", lambda _: int("the-first-value"))
    with pytest.raises(Refusal, match=r"failed with ValueError$"):
        await SecretStore(configs(a=f"file:{file}"), {}).get("a")


async def test_a_deleted_secret_is_dropped_at_the_next_refresh_and_may_come_back(file):
    store = SecretStore(configs(a=f"file:{file}"), {}, clock=lambda: 0)
    await store.get("a")

    file.unlink()
    await until(lambda: store.cached("a") is None)
    file.write_text("the-second-value")

    assert (await store.get("a")).reveal() == b"the-second-value"


async def test_a_value_is_never_served_past_three_refresh_periods(file):
    now = 0
    store = SecretStore(configs(a=f"file:{file}"), {}, clock=lambda: now)
    await store.get("a")
    now = 2.9
    assert store.cached("a")
    now = 3
    assert store.cached("a") is None


async def test_an_idle_secret_is_not_polled(file, stuck):
    now = 0
    stuck.set()
    store = SecretStore(configs(a=f"file:{file}"), {}, clock=lambda: now)
    await store.get("a")

    now = IDLE_SECONDS
    await asyncio.sleep(1.2)

    assert stuck.reads == 1
    await store.get("a")
    assert stuck.reads == 2


async def test_a_cancelled_waiter_leaves_the_read_to_the_others(file, stuck):
    store = SecretStore(configs(a=f"file:{file}"), {})
    first, second = (asyncio.create_task(store.get("a")) for _ in range(2))
    await until(lambda: stuck.reads)

    first.cancel()
    stuck.set()

    assert (await second).reveal() == b"the-first-value"
    assert stuck.reads == 1


async def test_a_hung_source_holds_one_thread_and_no_other_source(file, stuck, monkeypatch):
    monkeypatch.setattr(FileSource, "timeout", 0.05)
    store = SecretStore(configs(a=f"file:{file}", b="env:REAL"), {"REAL": "another-value"})
    for _ in range(3):
        with pytest.raises(Refusal, match="took over"):
            await store.get("a")
    assert stuck.reads == 1
    assert (await store.get("b")).reveal() == b"another-value"


def test_a_hung_source_does_not_delay_exit():
    script = """
import asyncio, threading
from tokenizer import config, sources, store
sources.VariableSource.read = lambda _: threading.Event().wait()
async def main():
    secrets = store.SecretStore({"a": config.SecretConfig(source="env:A", env="A", hosts="a")}, {})
    await asyncio.wait([asyncio.create_task(secrets.get("a"))], timeout=0.1)
    secrets.close()
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


async def test_a_reload_keeps_only_the_values_whose_source_is_unchanged():
    environ = {"ONE": "the-first-value", "TWO": "the-second-value"}
    store = SecretStore(configs(kept="env:ONE", moved="env:ONE", gone="env:ONE"), environ)
    kept, _, _ = [await store.get(name) for name in store.configs]

    store.reconfigure(configs(kept="env:ONE", moved="env:TWO"))

    assert store.cached("kept") is kept
    assert (await store.get("moved")).reveal() == b"the-second-value"
    with pytest.raises(Refusal, match="no secret named gone"):
        await store.get("gone")


async def test_a_read_overtaken_by_a_reload_is_not_handed_out(file, stuck):
    store = SecretStore(configs(a=f"file:{file}"), {"REAL": "the-second-value"})
    waiter = asyncio.create_task(store.get("a"))
    await until(lambda: stuck.reads)

    store.reconfigure(configs(a="env:REAL"))
    stuck.set()

    assert (await waiter).reveal() == b"the-second-value"
