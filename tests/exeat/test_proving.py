"""The proof commands, on one machine and against a broker."""

import gzip
import io
import re
import shlex
import shutil
import sqlite3
import sys
from contextlib import ExitStack, closing

import httpx
import pytest

from broker.acts import record_act
from broker.proof.shipment import Receipt
from broker.verify import verify_archive
from exeat import progress
from exeat.cli import main
from exeat.service.errors import Conflict
from exeat.service.routes.audit import log_of
from exeat.service.routes.proof import retain
from tests.support.archives import Pen, context, paths, stored
from tests.support.brokers import ROOT
from tests.support.fleet import InProcess
from tests.support.stores import StoreServers

CONFIG = {
    "agents": {"lead": {}, "payroll": {}},
    "teams": {"web": {"agents": ["lead"]}, "hr": {"agents": ["payroll"]}},
    "identities": [{"tokens": ["ci*"], "agents": "*"}],
    "retention": {"keep": "30d"},
}


@pytest.fixture
def say(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("EXEAT_BROKER", raising=False)

    def say(line, exits=0):
        code = main(shlex.split(line.removeprefix("exeat ")))
        said = "".join(capsys.readouterr())
        assert code == exits, said
        return said

    return say


@pytest.fixture
def home(tmp_path):
    for agent in ("one", "two"):
        record_act(tmp_path / "state", "revoke", {"agent": agent})
    return tmp_path / "state"


def test_the_commands_in_the_docs(say, home):
    block = re.search(r"```sh\n(.*?)```", (ROOT / "docs/proof.md").read_text(), re.S)[1]
    said = [say(line) for line in block.splitlines()]
    assert "is whole, and agrees with the checkpoint: 4 records in 2 segments" in said[2]
    assert "Nothing in the audit log" in said[4]


def test_a_broken_file_stops_verify_only_if_it_may_name_another_log(say, home, tmp_path):
    (tmp_path / "exeat.yaml").write_text("version: 1\nagnets: {}\n")
    assert "is whole" in say("audit verify")
    (tmp_path / "exeat.yaml").write_text("version: 1\nbroker: {ulr: 'https://broker.test'}\n")
    assert "ulr" in say("audit verify", exits=2)


def test_an_edited_index_is_caught(say, home):
    assert "agrees with the index" in say("audit verify --index")
    with closing(sqlite3.connect(home / "index/log.db")) as db, db:
        db.execute("DELETE FROM search_acts WHERE agent = 'two'")
    assert "BROKEN (bad_index): 00000002" in say("audit verify --index", exits=1)
    say("audit reindex")
    say("audit verify --index")


def test_a_stranger_verifies_a_bundle_with_no_state(say, home, tmp_path):
    check = say("audit export -o 'the log.gz'").splitlines()[-1].strip()
    shutil.rmtree(home)
    (tmp_path / "exeat.yaml").write_text("broken: [")
    assert "is whole: 4 records in 2 segments" in say(check)
    assert not home.exists()
    assert "not signed by the log's key" in say(check[:-43] + "A" * 43, exits=1)
    assert "go together" in say("audit verify --bundle 'the log.gz'", exits=2)
    assert "not a bundle" in say(check.replace("'the log.gz'", "exeat.yaml"), exits=2)


def test_evidence_is_not_overwritten_and_a_broken_log_is_exported_as_it_is(say, home, tmp_path):
    say("audit checkpoint -o kept")
    assert "kept exists" in say("audit checkpoint -o kept", exits=2)
    first = min((home / "journal").iterdir())
    first.write_bytes(first.read_bytes().replace(b'"one"', b'"1ne"'))
    assert "record 2: it was edited" in say("audit export -o bundle", exits=1)
    assert b'"1ne"' in gzip.decompress((tmp_path / "bundle").read_bytes())
    assert "KEPT (edited)" in say("audit prune --older-than 0s", exits=1)


def test_a_restored_copy_is_caught_by_a_checkpoint(say, home, tmp_path):
    shutil.copytree(home, tmp_path / "copy")
    record_act(home, "revoke", {"agent": "three"})
    (tmp_path / "kept").write_text(say("audit checkpoint"))
    shutil.rmtree(home)
    shutil.copytree(tmp_path / "copy", home)
    say("audit verify")
    assert "BROKEN (rolled_back): segment 3" in say("audit verify --checkpoint kept", exits=1)


def test_pruning_by_the_configuration_or_by_options(say, home, tmp_path):
    (tmp_path / "exeat.yaml").write_text("version: 1\nretention: {keep: 30d}\n")
    assert "Compressed 2 segments" in say("audit prune --compress-after 0s")
    assert "Would remove 4 records" in say("audit prune --older-than 0s --dry-run")
    assert "Removed 4 records in 2 segments" in say("audit prune --older-than 0s")
    assert "2 records in 1 segment, and 2 more pruned" in say("audit verify")


def test_with_no_log_nothing_is_made(say, tmp_path):
    for command in ("audit export", "audit checkpoint -o x"):
        assert "no audit log yet" in say(command, exits=2)
    say("audit prune --older-than 1d")
    assert list(tmp_path.iterdir()) == []


def test_a_broken_configuration_does_not_stop_verify(say, home, tmp_path):
    (tmp_path / "exeat.yaml").write_text("broken: [")
    assert "is whole" in say("audit verify")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_for_terminals(say, home, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    with monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(progress, "DELAY", 0)
        patch.setattr(sys, "stderr", screen)
        say("audit verify")
    assert bool(re.search(r"Verifying: \d+ B of \d+ B \(50%\)", screen.getvalue())) == terminal


@pytest.fixture(scope="module", params=["embedded", "postgres"])
def fleet(request, tmp_path_factory):
    with ExitStack() as stack:
        config = dict(CONFIG)
        if request.param == "postgres":
            config["stores"] = stack.enter_context(StoreServers()).fresh()
        fleet = stack.enter_context(InProcess(tmp_path_factory.mktemp("fleet"), config))
        pen = Pen(fleet.service.archive, agents=["lead", "payroll"])
        pen.requests("/ours").requests("/theirs", agent="payroll", number=2).ship("closed")
        yield fleet


@pytest.fixture
def ask(say, fleet, monkeypatch):
    def ask(line, role, exits=0, teams=("*",)):
        for name, value in fleet.environ(fleet.token(role, teams=teams)).items():
            monkeypatch.setenv(name, value)
        return say(line, exits)

    return ask


@pytest.mark.slow
class TestAtABroker:
    def test_an_auditor_does_what_is_done_locally(self, ask, fleet, tmp_path):
        assert f"audit log at {fleet.url} is whole" in ask("audit verify", "auditor")
        ask("audit checkpoint -o kept", "auditor")
        assert "agrees with the checkpoint" in ask("audit verify --checkpoint kept", "auditor")
        check = ask("audit export -o bundle", "auditor").splitlines()[-1].strip()
        assert "agrees with the checkpoint" in ask(f"{check} --checkpoint kept", "auditor")
        assert b"/theirs" in gzip.decompress((tmp_path / "bundle").read_bytes())
        assert stored(fleet.service.archive, "audit_export")[-1]["by"].startswith("token:auditor")
        assert not (tmp_path / "state").exists()

    def test_an_edited_index_is_caught(self, ask, fleet):
        assert "every team" in ask("audit verify --index", "auditor", exits=2, teams=["web"])
        assert "agrees with the index" in ask("audit verify --index", "auditor")
        with log_of(fleet.service).index.writing(None) as db:
            db.run("DELETE FROM search_requests WHERE path = '/ours'")
        assert "bad_index" in ask("audit verify --index", "auditor", exits=1)
        ask("audit reindex", "auditor")

    def test_a_teams_auditor_gets_no_other_teams_records(self, ask, tmp_path):
        assert "is whole" in ask("audit verify", "auditor", teams=["web"])
        assert "extract" in ask("audit export -o bundle", "auditor", teams=["web"])
        extract = gzip.decompress((tmp_path / "bundle").read_bytes())
        assert re.findall(rb"/ours|/theirs|payroll|token:", extract) == [b"/ours"]

    @pytest.mark.parametrize("path", ["keys", "verify", "checkpoint", "bundle"])
    def test_only_auditors_read(self, fleet, path):
        others = [fleet.token(role) for role in ("launcher", "approver")] + [fleet.enrolment("ci")]
        statuses = [fleet.ask("GET", f"/v1/proof/{path}", each).status for each in (None, *others)]
        assert statuses == [401, 403, 403, 403]

    def test_only_an_admin_of_all_prunes_and_not_below_the_retention(self, ask, fleet):
        ask("audit prune", "auditor", exits=2)
        assert "every team" in ask("audit prune", "admin", exits=2, teams=["web"])
        assert "keeps its log for 30d" in ask("audit prune --older-than 1s", "admin", exits=2)
        assert "Compressed 1 segment" in ask("audit prune --compress-after 0s", "admin")
        assert paths(fleet.service.archive) == ["/ours", "/theirs"]

    def test_the_brokers_own_file_reads_its_stores_directly(self, say, fleet, monkeypatch):
        monkeypatch.setenv("EXEAT_HOME", str(fleet.project.home))
        assert "is whole" in say(f"audit verify --index -c {fleet.project.file}")

    def test_no_shipped_record_spoils_a_listing(self, ask, fleet):
        deep = {}
        for _ in range(250):
            deep = {"a": deep}
        pen = Pen(fleet.service.archive).requests()
        act = {"type": "sandbox", "time": 1, "act": "exec", "deep": deep}
        clipped = pen.decision("/clipped", secrets=[["key", "env:K", 1], "…"], clipped=True)
        pen.write(pen.decision("/deep", detail=deep), act, clipped).ship("closed")
        said = ask("audit", "auditor")
        assert "/ours" in said and "/clipped" in said and "2 records left out" in said
        ask("audit --acts", "auditor")
        ask(f"audit show {clipped['id']}", "auditor")

    def test_only_the_identity_that_registered_a_writer_ships_it(self, ask, fleet, monkeypatch):
        mine, other = (fleet.client(token=fleet.enrolment(name)) for name in ("ci", "ci-2"))
        writer = mine.post("/v1/sidecar/writers", dict)["writer"]
        identity = fleet.service.stores.writers.get(writer).identity
        pen = Pen(fleet.service.archive, identity, writer=writer)
        pen.write(context(launched_by="token:ci"), pen.decision("/shipped"))
        for _ in range(2):
            with pytest.raises(Conflict, match="identity"):
                other.post("/v1/sidecar/journal", Receipt, pen.shipment())
            assert mine.post("/v1/sidecar/journal", Receipt, pen.shipment()).size == len(pen.data)
        monkeypatch.setattr("broker.proof.archive.ABANDONED_SECONDS", 0)
        assert "1 abandoned journal" in ask("audit verify", "auditor")
        ask("audit verify --strict", "auditor", exits=1)

    def test_a_killed_sidecars_records_come_with_its_successor(self, fleet, tmp_path):
        archive, host = (
            fleet.service.archive,
            fleet.joined(tmp_path / "host", fleet.enrolment("ci")),
        )
        before = len(paths(archive))
        with host.serve("lead") as sidecar:
            with httpx.Client(
                proxy=sidecar.env["HTTP_PROXY"], trust_env=False, timeout=30
            ) as client:
                for number in range(5):
                    assert client.get(f"http://refused.test/{number}").status_code == 403
            [spooled] = host.home.glob("spool/*/*/*.jsonl")
            sidecar.wait_for(lambda: b'"/4"' in spooled.read_bytes(), "the last refusal's record")
            sidecar.process.kill()
        with host.serve("lead"):
            pass
        assert paths(archive)[before:] == [f"/{number}" for number in range(5)]
        assert "crashed" in [note.kind for note in verify_archive(archive).notes]
        assert (verify_archive(archive).ok, list(host.home.glob("spool/*/*"))) == (True, [])

    def test_the_chore_applies_the_retention(self, fleet, monkeypatch):
        archive = fleet.service.archive
        later = archive.clock() + 31 * 86_400
        monkeypatch.setattr(archive, "clock", lambda: later)
        retain.work(fleet.service)
        assert (paths(archive), stored(archive, "prune")[0]["by"]) == ([], "broker")
