"""key, delegate, chain show and revoke, and --chain in place of --agent."""

import json
import re
import shlex
import stat
import time
from pathlib import Path

import httpx
import pytest

import exeat
from broker.audit import journal_records
from broker.keyfiles import chain_text
from broker.minting import extend
from exeat.cli import main
from exeat.config import load
from exeat.identity import Identity
from exeat.trust import sandbox_may_write
from policies.grants import Grant
from tests.support.ca import Ca
from tests.support.programs import ROOT, wait_until
from tests.support.upstream import Upstream, chunked_head, reply
from tests.support.wire import chunk

CI = "--chain ci.chain --key ci.key"
TO_CI = "delegate --agent lead --name ci --holder ci.key.pub"
READ = "--allow '{host: \"HOST\", addresses: 127.0.0.1, methods: GET}'"


@pytest.fixture
def say(desk, monkeypatch, capsys):
    monkeypatch.chdir(desk.folder)
    monkeypatch.setenv("EXEAT_HOME", str(desk.home))

    def say(line, exits=0):
        line = line.replace("URL", desk.url).replace("HOST", desk.site.authority)
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert status == exits, out + err
        return err if exits == 2 else out

    say("key new ci.key")
    return say


@pytest.fixture
def laptop(say, desk, monkeypatch):
    """Another machine, with the same file and a state of its own, which this one trusts."""

    def laptop(line):
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("EXEAT_HOME", str(desk.folder.parent / "laptop"))
            return say(line)

    Path("laptop.pub").write_text(laptop("key show --issuer"))
    trust = "issuers:\n  laptop: {keys: laptop.pub, addresses: 127.0.0.1, trust: verified}\n"
    desk.edit("upstream:", f"{trust}upstream:")
    return laptop


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def denied(client):
    return client.get("/").headers.get("Exeat-Denied")


def test_a_key_pair_is_private_and_never_overwritten(say):
    assert stat.S_IMODE(Path("ci.key").stat().st_mode) == 0o600
    assert say("key show ci.key") == Path("ci.key.pub").read_text()
    assert "ci.key exists" in say("key new ci.key", exits=2)
    assert "is not a chain" in say(f"{TO_CI} {READ} --out ci.key", exits=2)
    assert len({say("key show"), say("key show --issuer"), say("key show ci.key")}) == 3
    published = json.loads(say("key show --issuer --format jwks ci.key"))["keys"]
    assert [sorted(key) for key in published] == [["alg", "crv", "kid", "kty", "use", "x"]] * 2


def test_a_delegated_chain_has_what_it_was_given_and_is_recorded(say, desk):
    say(f"{TO_CI} {READ} --secret github --out ci.chain")
    say(f"check {CI} --secret github GET URL/repos")
    assert "no   lead/ci" in say(f"check {CI} POST URL/repos", exits=1)
    assert "denied_by_rule" in say(f"check {CI} GET URL/payroll/x", exits=1)
    assert "lead/ci/T-1" in say(f"check {CI} --task T-1 GET URL/repos")
    assert exeat.check(load(), None, "GET", desk.url, chain="ci.chain", key="ci.key")
    assert [act["agent"] for act in journal_records(desk.home, "delegate")] == ["lead/ci"]
    say("audit verify")


def test_a_chain_is_of_no_use_without_its_key_or_outside_its_project(say, desk):
    say(f"{TO_CI} {READ} --out ci.chain")
    say("key new thief.key")
    for key in ("", "--key thief.key"):
        assert "another key" in say(f"check --chain ci.chain {key} GET URL", exits=2)
        again = f"delegate --chain ci.chain {key} --name x --holder thief.key.pub {READ}"
        assert "another key" in say(again, exits=2)
    assert "not its .pub" in say("check --chain ci.chain --key ci.key.pub GET URL", exits=2)
    desk.edit("project: acme", "project: other")
    assert "is for the project acme" in say(f"check {CI} GET URL", exits=2)


def test_the_machines_own_key_holds_a_chain_by_default(say):
    holder = say("key show")
    Path("own.chain").write_text(say(f"delegate --agent lead --name me --holder {holder} {READ}"))
    assert "lead/me" in say("check --chain own.chain GET URL")


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ("--allow evil.test", "the host evil.test, which lead/ci does not have"),
        ("--allow HOST", "any method to any path"),
        ("--capability github-read", "the host api.github.com"),
        (f"{READ} --secret github", "the secret github, which lead/ci does not"),
        (f"{READ} --budget 6MB", "6 MB per day, which lead does not have"),
        (f"{READ} --ttl 2h", "a ttl of 2h, and lead/ci has"),
    ],
)
def test_asking_for_more_than_any_ancestor_names_the_excess(say, asked, named):
    say(f"{TO_CI} {READ} --ttl 1h --out ci.chain")
    assert named in say(f"delegate {CI} --name x --holder ci.key.pub {asked} --out x", exits=2)
    assert not Path("x").exists()


@pytest.mark.parametrize(
    ("asked", "why"),
    [
        (f"{READ} --name reviewer", "lead/reviewer is a configured agent"),
        (f"{READ} --name a/b", "is not an agent's name"),
        (f"{READ} --holder ci.key", "is a private key"),
        (f"{READ} --secret gihtub", "did you mean github?"),
        (f"{READ} --ttl soon", "not a duration"),
        (f"{READ} --budget ''", "not a size"),
        (f"{READ} --allow inherit", "give it alone"),
        ("--allow '{host: a.test, method: GET}'", "did you mean methods?"),
        ("--allow '{host: a.test'", "--allow:"),
        ("--grant missing.yaml", "can't read the grant"),
        ("", "allows nothing"),
    ],
)
def test_a_mistaken_delegation_says_why(say, asked, why):
    assert why in say(f"{TO_CI} {asked}", exits=2)


def test_flags_add_to_a_grant_file(say):
    Path("ci.yaml").write_text("allow: inherit\ndeny: a.test\nbudget: {bytes: 1MB}\nttl: 2h\n")
    say(f"{TO_CI} --grant ci.yaml --deny b.test --budget '{{requests: 9}}' --out ci.chain")
    lead, ci = rows(say("chain show --chain ci.chain --format jsonl"))
    assert ci["allow"] == lead["allow"]
    assert ci["deny"] == [*lead["deny"], "{host: a.test}", "{host: b.test}"]
    assert [(b["agent"], b["left"]) for b in ci["budgets"]] == [("lead", 5_000_000), ("lead/ci", 9)]
    assert 7100 < ci["ttl"] <= 7200
    Path("ci.yaml").write_text("allow: inherit\nbudget:\n")
    assert "budget is empty" in say(f"{TO_CI} --grant ci.yaml", exits=2)


def test_nothing_is_signed_from_a_file_that_a_sandbox_wrote(say, desk):
    with sandbox_may_write([desk.folder], desk.home):
        desk.edit("5MB", "5GB")
    assert "exeat trust" in say(f"{TO_CI} {READ}", exits=2)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "not a chain file"),
        ('{"version": 1, "links": []}', "not a chain file"),
        ('{"version": 1, "links": ["\\ud800.b.c"]}', "not a chain file"),
        ('{"version": 1, "links": ["a.b.c"]}', "is not a JWT"),
        ('{"version": 2}', "upgrade exeat"),
    ],
)
def test_a_bad_chain_file_says_why(say, content, why):
    Path("ci.chain").write_text(content)
    assert why in say(f"check {CI} GET URL", exits=2)


def test_the_tree_shows_what_is_left_once_ancestors_have_spoken(say, desk):
    desk.config.write_text("""\
version: 1
project: acme
agents:
  lead:
    allow: [{host: a.test, paths: /acme/**}, {host: b.test, paths: /*/x}]
    budget: {bytes: 5MB}
    ttl: 1h
  first:
    parent: lead
    allow: [{host: a.test, methods: GET}, {host: b.test, paths: /y/*}, c.test]
    budget: {bytes: 9MB}
    ttl: 9h
  second: {parent: lead}
""")
    say("revoke --agent second")
    assert say("chain show").splitlines()[1:] == [
        "└── lead",
        "    │ allow   {host: a.test, paths: [/acme/**]}",
        "    │ allow   {host: b.test, paths: [/*/x]}",
        "    │ secrets none",
        "    │ budget  5 MB left of 5 MB per day",
        "    │ ttl     1h",
        "    ├── first",
        "    │     allow   {host: a.test, methods: [GET], paths: [/acme/**]}",
        "    │     allow   {host: b.test, paths: [/y/*]} in part, as far as lead allows",
        "    │     secrets none",
        "    │     budget  5 MB left of lead's 5 MB per day",
        "    │     ttl     1h",
        "    └── second  cut off: lead/second is revoked",
        "          allow   nothing",
        "          secrets none",
        "          budget  5 MB left of lead's 5 MB per day",
        "          ttl     1h",
    ]


def test_a_revoked_link_ends_all_that_its_holder_signs_but_not_its_name(say, desk):
    say(f"{TO_CI} {READ} --out ci.chain")
    held = Identity.of(load(), chain=Path("ci.chain"), key=Path("ci.key")).hold(load(), desk.home)
    assert "of lead/ci" in say(f"revoke --link {held.chain.id[:12]}")

    fresh = extend(held, "fresh", Grant(allow="*"), None, time.time(), held.key.public_key())
    Path("fresh.chain").write_text(chain_text(fresh.tokens))
    assert "chain_revoked" in say("check --chain fresh.chain --key ci.key GET URL", exits=1)
    assert "is revoked" in say(f"delegate {CI} --name x --holder ci.key.pub {READ}", exits=2)
    assert "can't be restored" in say("revoke --chain ci.chain --undo", exits=2)

    say(f"{TO_CI} {READ} --out ci.chain")
    say(f"check {CI} GET URL")
    [listed] = rows(say("revoke list --format jsonl"))
    assert (listed["agent"], listed["link"]) == ("lead/ci", held.chain.id)


def test_revoking_one_of_an_agents_links_mentions_the_rest(say, capsys):
    for file in ("old.chain", "new.chain"):
        say(f"{TO_CI} {READ} --out {file}")
    assert main(["revoke", "--chain", "old.chain"]) == 0
    assert "lead/ci has had 1 other link, not revoked" in capsys.readouterr().err


def test_a_link_that_each_run_mints_afresh_is_revoked_by_its_path(say):
    say(f"delegate --agent reviewer --task T-1 --name ci --holder ci.key.pub {READ} --out ci.chain")
    *minted, _ = rows(say("chain show --chain ci.chain --format jsonl"))
    assert len(minted) == 3
    for row in minted:
        assert f"--agent {row['agent']}\n" in say(f"revoke --link {row['link']}", exits=2)


def test_only_a_configured_agent_or_its_task_can_be_restored(say):
    say(f"{TO_CI} {READ} --out ci.chain")
    assert "Revoked lead/ci in acme" in say("revoke --agent ci")
    assert "lead/ci is revoked" in say(f"{TO_CI} {READ}", exits=2)
    for undo in ("--agent ci", "--agent lead --task ci", "--agent lead/ci --project acme"):
        say(f"revoke {undo} --undo", exits=2)
    assert "chain_revoked" in say(f"check {CI} GET URL", exits=1)

    say("revoke --agent reviewer --task T-1")
    assert "Restored" in say("revoke --agent reviewer --task T-1 --undo")
    assert [row["agent"] for row in rows(say("revoke list --format jsonl"))] == ["lead/ci"]


def test_another_machines_chain_is_bounded_and_revoked_under_its_issuers_name(say, laptop):
    laptop(f"{TO_CI} {READ} --secret github --out ci.chain")
    assert "laptop may not grant the secret github" in say(f"check {CI} GET URL", exits=2)
    laptop(f"{TO_CI} {READ} --out ci.chain")
    say("revoke --agent lead")
    say(f"check {CI} GET URL")

    assert "--unseen" in say("revoke --agent lead --issuer laptop", exits=2)
    assert "did you mean laptop?" in say("revoke --agent lead --issuer lpatop --unseen", exits=2)
    say("revoke --agent lead --issuer laptop --unseen")
    assert "chain_revoked" in say(f"check {CI} GET URL", exits=1)
    assert "can't be restored" in say("revoke --agent lead --issuer laptop --undo", exits=2)


def test_a_holder_cannot_take_another_agents_home(say, laptop):
    names = set()
    for machine in (say, laptop):
        machine(f"{TO_CI} {READ} --out ci.chain")
        names.add(Identity.of(load(), chain=Path("ci.chain"), key=Path("ci.key")).name)
    assert len(names) == 2
    assert all(name.startswith("ci@") for name in names)


@pytest.mark.slow
def test_revoking_a_link_ends_an_open_stream_and_outlasts_a_restart(say, desk, tmp_path):
    ca = Ca(tmp_path / "stream-ca")
    with Upstream(ca.server_context("api.example.test")) as api:
        api.answer = chunked_head() + chunk(b"event\n")
        Path("ca.pem").write_bytes(ca.file.read_bytes())
        desk.edit(desk.site.authority, host := f"api.example.test:{api.port}")
        say(f"{TO_CI} --allow inherit --out ci.chain")
        served = desk.serve(*CI.split(), "--task", "T-1", agent=None)
        with served.client.stream("GET", f"https://{host}/events") as stream:
            lines = stream.iter_lines()
            assert next(lines) == "event"
            say("revoke --chain ci.chain")
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                next(lines)
        served.stop()
        again = desk.serve(*CI.split(), agent=None).client
        assert again.get(f"https://{host}/").headers["Exeat-Denied"] == "chain_revoked"
        assert len(api.requests) == 1


@pytest.mark.slow
def test_signing_again_does_not_refill_a_budget(say, desk):
    desk.edit("upstream:", "isolation: {unverified: none}\nupstream:")
    for name, expected in (("one", None), ("two", "budget_spent")):
        say(f"{TO_CI} {READ} --budget '{{requests: 1}}' --out ci.chain")
        say(f"delegate {CI} --name {name} --holder ci.key.pub {READ} --out child.chain")
        served = desk.serve("--chain", "child.chain", "--key", "ci.key", agent=None)
        assert denied(served.client) == expected
        served.stop()
    assert "0 requests left of lead/ci's 1 request" in say("chain show --chain child.chain")
    assert len(desk.site.visits) == 1


@pytest.mark.slow
def test_a_key_withdrawn_from_the_file_stops_its_chain_on_reload(say, laptop, desk):
    laptop(f"{TO_CI} {READ} --out ci.chain")
    served = desk.serve(*CI.split(), agent=None)
    assert denied(served.client) is None
    desk.edit("keys: laptop.pub", "keys: ci.key.pub")
    served.wait_for("reloaded")
    assert denied(served.client) == "chain_expired"
    assert "not signed by a trusted issuer" in served.log
    assert {row["issuer"] for row in rows(say("audit --format jsonl"))} == {"laptop"}


@pytest.mark.slow
def test_a_key_withdrawn_from_a_jwks_stops_its_chain_unprompted(laptop, desk, tmp_path):
    ca = Ca(tmp_path / "id-ca")
    with Upstream(ca.server_context("127.0.0.1")) as server:
        server.answer = reply(laptop("key show --issuer --format jwks"))
        url = f"https://127.0.0.1:{server.port}/jwks"
        desk.edit("keys: laptop.pub", f'jwks: "{url}", ca_file: {ca.file}, refresh: 1s')
        laptop(f"{TO_CI} {READ} --out ci.chain")
        client = desk.serve(*CI.split(), agent=None).client
        assert denied(client) is None
        server.answer = reply(laptop("key show --format jwks"))
        wait_until(lambda: denied(client) == "chain_expired", "the chain's end", 10)


def test_the_commands_in_the_manual_work(say, desk):
    page = (ROOT / "docs/chains.md").read_text().replace("\\\n", "")
    desk.edit(f'"{desk.site.authority}"', "api.github.com")
    for name in ("ci.key", "ci.key.pub"):
        Path(name).unlink()
    commands = re.findall(r"^exeat ([^#\n]+)", page, re.M)
    assert [say(command) for command in commands][-1].startswith("Revoked the link")
