"""Kinds and sources of secret, each used in earnest by a joined sidecar."""

import asyncio
import json
import socket
import struct
import time

import pytest

from tests.e2e.test_kinds import AWS, echo, signed_by_aws_keys
from tests.support.asker import Asker
from tests.support.joined import REAL
from tests.support.token_endpoints import PEM, GoogleServer
from tests.support.wire import Wire, head
from tokenizer.sealed import OpenKey, Sealed, new_open_key

pytestmark = pytest.mark.slow

PLUGIN = """
from exeat.plugin import CredentialKind, Material

class Reversed(CredentialKind):
    suffix: str

    def derive(self, material, context):
        return Material(material.value[::-1] + self.suffix.encode(), {"root": material.value})

class Stamped(CredentialKind):
    header: str

    async def apply(self, secret, draft):
        draft.set_header(self.header.encode(), secret.reveal()[:6])
"""


@pytest.fixture
def grant(site, tmp_path):
    """Gives `lead` the secret `it`, kept in a file unless it has another source."""

    def grant(content, keys, allow=site.rule, **sections):
        (tmp_path / "it").write_text(content)
        secret = {"source": f"file:{tmp_path / 'it'}", "hosts": [site.host]} | keys
        lead = {"allow": [allow], "secrets": ["it"]}
        site.change(secrets={"it": secret}, agents={"lead": lead}, **sections)

    return grant


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (about := tmp_path / "plugin/joined_kinds-1.dist-info").mkdir(parents=True)
    (about.parent / "joined_kinds.py").write_text(PLUGIN)
    (about / "METADATA").write_text("Name: joined_kinds\nVersion: 1\n")
    points = (f"joined-{name.lower()} = joined_kinds:{name}" for name in ("Reversed", "Stamped"))
    (about / "entry_points.txt").write_text("\n".join(["[exeat.credential_kinds]", *points]))
    monkeypatch.syspath_prepend(about.parent)


def all_that_is_told(site):
    asker = Asker(site)
    want = {"chain": {"binding": asker.bind("lead")}, "holder": "a" * 32, "names": ["it"]}
    [given] = asker.post("secrets", {"wants": [want]}).json
    return given["it"]["value"], asker.post("charter", method="GET").text


async def test_a_google_key_stays_with_the_broker(site, grant):
    key = json.dumps({"client_email": GoogleServer.ACCOUNT, "private_key": PEM})
    with GoogleServer(site.ca) as google:
        hosts = dict.fromkeys(("api.test", "mint.test"), "127.0.0.1")
        keys = {"kind": "google", "scopes": "a-scope", "token_url": f"{google.url}/token"}
        grant(key, keys, upstream={"hosts": hosts})
        async with site.sidecar() as agent:
            assert agent.session.placeholders.of("it").startswith("ya29.")
            assert (await agent.get(token="it")).status == 200
        value, charter = all_that_is_told(site)
    assert [f"Bearer {token}" for token in google.minted] == [site.api.requests[0]["Authorization"]]
    assert (value["fields"], "a-scope" in charter) == ([], False)


async def test_a_sealed_value_is_opened_by_the_broker_and_keeps_to_its_hosts(site, grant, tmp_path):
    key = new_open_key()

    def seal_for(host):
        text = Sealed(REAL.encode(), (host,), int(time.time()) + 600).seal(OpenKey(key).seal_key)
        keys = {"source": f"sealed:{text}", "env": "IT"}
        grant(key.decode(), keys, tokenizer={"open_key": f"file:{tmp_path / 'it'}"})
        return text

    text = seal_for(site.host)
    async with site.sidecar() as agent:
        assert (await agent.get(token="it")).status == 200
    assert [each for each in (text, key.decode()) if each in str(all_that_is_told(site))] == []
    seal_for("elsewhere.test")
    async with site.sidecar() as agent:
        assert (await agent.get(token="it")).code == "placeholder_misuse"
    assert [each["Authorization"] for each in site.api.requests] == [f"Bearer {REAL}"]


async def test_a_plugin_that_derives_runs_at_the_broker_and_keeps_its_fields(site, grant, plugin):
    grant(REAL, {"kind": "joined-reversed", "env": "IT", "suffix": "-suffix"})
    site.api.answer = echo
    async with site.sidecar() as agent:
        assert REAL[::-1].encode() not in (await agent.get(token="it")).body
    assert site.api.requests[0]["Authorization"] == f"Bearer {REAL[::-1]}-suffix"
    value, charter = all_that_is_told(site)
    assert (value["fields"], "suffix" in charter) == ([], False)


async def test_a_plugin_that_signs_runs_at_the_sidecar(site, grant, plugin):
    grant(REAL, {"kind": "joined-stamped", "env": "IT", "header": "X-Stamp"})
    async with site.sidecar() as agent:
        assert (await agent.get(token="it")).status == 200
    assert site.api.requests[0]["X-Stamp"] == REAL[:6]


async def test_an_aws_request_is_signed_with_the_real_keys_which_are_scrubbed(site, grant):
    grant(json.dumps(AWS), {"kind": "aws"})
    site.api.answer = echo
    async with site.sidecar() as agent:
        scope = f"{agent.session.placeholders.of('it')}/20260101/eu-west-1/s3/aws4_request"
        header = f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature={'0' * 64}"
        answer = await agent.get("/bucket/key", headers={"Authorization": header})
    assert answer.status == 200
    assert signed_by_aws_keys(site.api.requests[0])
    assert [value for value in AWS.values() if value.encode() in answer.body] == []


def log_in(agent, host):
    """What the server says once the placeholder is given as the password, and a query sent."""

    def message(kind, body):
        return kind + struct.pack("!i", len(body) + 4) + body

    def until(last):
        said = b""
        while True:
            kind, size = struct.unpack("!ci", wire.read(5))
            said += wire.read(size - 4)
            assert kind != b"E", said
            if kind == last:
                return said

    with socket.create_connection(agent.address, timeout=30) as line:
        wire = Wire(line)
        wire.send(head(f"CONNECT {host} HTTP/1.1", [("Host", host)]))
        assert wire.read_head().status == 200
        wire.send(message(b"", b"\0\3\0\0user\0exeat\0database\0postgres\0\0"))
        until(b"R")
        wire.send(message(b"p", agent.session.placeholders.of("it").encode() + b"\0"))
        until(b"Z")
        wire.send(message(b"Q", b"select 'I am ' || current_user\0"))
        return until(b"Z")


async def test_a_real_postgres_takes_the_login(site, grant, servers):
    servers.postgres.start()
    servers.postgres.sql(f"create role joined login password '{REAL}'")
    host = f"db.test:{servers.postgres.port}"
    grant(
        REAL,
        {"kind": "postgres", "user": "joined", "hosts": [host]},
        {"host": host, "protocol": "tcp", "addresses": ["127.0.0.1/32"]},
        upstream={"ca_file": servers.ca.file, "hosts": {"db.test": "127.0.0.1"}},
    )
    async with site.sidecar() as agent:
        assert b"I am joined" in await asyncio.to_thread(log_in, agent, host)
