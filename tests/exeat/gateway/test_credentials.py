"""`exeat credential`, on one machine."""

import json
import stat
from urllib.parse import urlsplit

import pytest

from exeat.cli import main


@pytest.fixture
def exeat(own, monkeypatch, capsys):
    monkeypatch.setenv("EXEAT_HOME", str(own.project.home))
    monkeypatch.chdir(own.project.work)
    own.project.write(own.config | {"gateway": {"url": "https://localhost:8443/"}})

    def exeat(words, exits=0):
        code = main(["credential", *words.split(), "-c", str(own.project.file)])
        out, err = capsys.readouterr()
        assert code == exits, err
        return err if exits else out

    return exeat


def test_one_is_made_listed_revoked_and_recorded_and_its_password_is_kept_nowhere(own, exeat):
    made = json.loads(exeat("new --agent reader --task T-1 --ttl 2h --sandbox vm-7"))
    url, token = urlsplit(made["proxy_url"]), made["environment"]["TOKEN"]
    assert (url.scheme, url.hostname, url.port) == ("https", "localhost", 8443)
    assert made["expires_at"] - made["created_at"] == 7200
    assert (token[:4], len(token), token != own.real) == ("ghp_", len(own.real), True)
    assert "PRIVATE" not in made["ca_pem"]

    [row] = map(json.loads, exeat("list --format jsonl").splitlines())
    assert (row["id"], row["agent"], row["sandbox"]) == (made["id"], "reader/T-1", "vm-7")
    assert "reader/T-1" in exeat("list")
    assert exeat("list --project other") == ""
    files = [path for path in own.project.home.rglob("*") if path.is_file()]
    assert not any(url.password.split("-")[2].encode() in path.read_bytes() for path in files)

    exeat(f"revoke {made['proxy_url']}")
    assert exeat("list") == ""
    assert "there is no credential" in exeat(f"revoke {made['id']}", exits=2)
    lines = (line for path in own.project.home.glob("journal/*.jsonl") for line in path.open())
    acts = [each for each in map(json.loads, lines) if each.get("credential") == made["id"]]
    assert sorted(each["type"] for each in acts) == ["credential_new", "credential_revoke"]


def test_an_env_file_is_private_and_replaces_only_its_own_kind(own, exeat):
    file = own.project.work / "agent.env"
    for _ in range(2):
        id = exeat("new --agent writer --env-file agent.env --seen-at /etc/exeat").strip()
        assert id in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "SSL_CERT_FILE=/etc/exeat/ca-bundle.pem\n" in file.read_text()
    assert str(own.project.work) not in file.read_text()
    file.write_text("MINE=1\n")
    assert "did not write it" in exeat("new --agent writer --env-file agent.env", exits=2)
    assert file.read_text() == "MINE=1\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--agent wrter", "writer"),
        ("--agent writer --ttl 31d", "gateway.max_ttl"),
        ("--agent writer --ttl 0", "ttl"),
        ("--agent writer --task a/b", "task"),
        ("--agent stranger", "needs the isolation level vm"),
        ("--agent stranger --isolation container", "needs the isolation level vm"),
        ("--agent writer --seen-at /etc", "--env-file"),
        ("--agent writer --env-file x --trust missing.pem", "missing.pem"),
    ],
)
def test_a_bad_order_leaves_no_credential(exeat, words, said):
    assert said in exeat(f"new {words}", exits=2)
    assert exeat("list") == ""


def test_a_strong_enough_sandbox_meets_the_floor(exeat):
    assert json.loads(exeat("new --agent stranger --isolation vm"))["isolation"] == "vm"


def test_the_gateways_address_must_be_known(own, exeat):
    own.project.write(own.config)
    assert "gateway.url" in exeat("new --agent writer", exits=2)
