import csv
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import closing, suppress
from datetime import datetime

import pytest

import exeat
from bench.journals import fill
from broker.audit import segment_files
from broker.proof.archive import open_archive
from tests.support.programs import ROOT, program
from tests.support.scribe import Scribe
from tests.support.serve import EXEAT


@pytest.fixture
def home(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def scribe(home):
    with closing(open_archive(home)) as archive:
        yield Scribe(archive)


def environ(home):
    return {"PYTHONPATH": str(ROOT), "EXEAT_HOME": str(home)}


def test_each_flag_is_a_filter_and_a_keyword(ask, home):
    fill(home, 1000)
    everything = ask.rows("")
    some = next(row for row in everything[100:] if row["task"])
    for name, value in {
        **{name: some[name] for name in ("task", "sandbox", "launched_by", "host", "method")},
        "decision": "deny",
        "code": "not_allowed",
    }.items():
        expected = [row for row in everything if row[name] == value]
        assert 0 < len(expected) < len(everything)
        assert ask.rows(f"--{name.replace('_', '-')}", value) == expected
        assert list(exeat.audit_rows(**{name: value})) == expected
    both = [row for row in everything if {"github", "model"} & set(row["secrets"])]
    assert ask.rows("--secret github,model") == ask.rows("--secret github --secret model") == both
    assert {row["agent"] for row in ask.rows("--agent lead --no-descendants")} == {"lead"}
    start, end = everything[10]["time"], everything[20]["time"]
    assert ask.rows("--since", start, "--until", end) == everything[10:20]
    assert list(exeat.audit_rows("bench", since=datetime.fromisoformat(start))) == everything[10:]
    assert ask.rows("--limit 3") == everything[-3:]
    assert ask("--since 2000-01-01 -n1").err == "exeat: from 2000-01-01 00:00:00 UTC\n"
    assert "no requests match" in ask("--host nowhere.test").err
    totals = ask.rows("--group-by launched-by --group-by day")
    assert sum(each["requests"] for each in totals) == len(everything)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--code not_alowed", "did you mean not_allowed"),
        ("--since teatime", "write it like 7d"),
        ("--group-by colour", "can't be grouped by 'colour'"),
        ("--group-by host --follow", "can't be followed"),
        ("--sort denied", "add --group-by"),
        ("--acts --host a.test", "acts have no host"),
        ("show nothing-1", "no decision 'nothing-1'"),
        ("sql SELEKT", "syntax error"),
    ],
)
def test_mistakes_are_named(ask, home, words, message):
    assert message in ask(words, exits=2).err
    assert not home.exists()


def test_an_agents_text_stays_text(ask, scribe):
    evil = "=cmd|'x'!A1\x1b[2J\u202e\x7f\n"
    detail = {"reason": evil, evil: evil, "git": 5, "shadow": {"decision": "deny", "reasons": 1}}
    its = scribe.request(evil, host=evil, path=evil, detail=detail)
    scribe.request(evil, host=evil, code="foreign_credential")
    scribe.archive.record("revoke", {"by": evil, "reason": evil})
    quoted = evil.replace('"', '""')
    for words in (
        *([""], ["--shadow"], ["--group-by agent,path"], ["--acts"], ["findings"]),
        ["sql", f'SELECT path AS "{quoted}", host, host FROM requests'],
    ):
        for form in ("table", "jsonl", "csv"):
            out = ask(*words, "--format", form).out
            assert "cmd" in out
            assert out.replace("\n", "").isprintable()
        assert not any(cell.startswith("=") for row in csv.reader(out.splitlines()) for cell in row)
    assert ask("show", its).out.replace("\n", "").isprintable()
    assert ask.rows("")[0]["path"] == evil


def test_show_names_refs_tools_and_the_approver(ask, scribe):
    refs = [{"ref": "refs/heads/agent/fix", "action": "create"}]
    detail = {
        "git": {"repo": "acme/app", "service": "push", "refs": refs},
        "calls": [{"kind": "rpc", "action": "tools/call", "name": "search"}],
        "approval": {"id": "a1", "by": "approver@example.com"},
    }
    its = scribe.request(
        detail=detail, secrets=[["github", "vault:kv#token", "7"]], policy_revision="r9"
    )
    shown = {" ".join(line.split()) for line in ask("show", its).out.splitlines()}
    assert shown >= {
        "git push acme/app",
        "git ref create refs/heads/agent/fix",
        "MCP tool search",
        "approver approver@example.com (request a1)",
        "secret github from vault:kv#token, version 7",
        "policy revision r9",
    }


def test_the_index_is_not_evidence(ask, home):
    fill(home, 100)
    first = ask.rows("")[0]
    file = segment_files(home)[0]
    file.write_bytes(file.read_bytes().replace(b'"port":443', b'"port":444', 1))
    assert "does not say what the index does" in ask("show", first["decision_id"], exits=1).err
    assert "built anew" in ask("reindex").out
    assert ask.rows("")[0] == first | {"port": 444}


def test_a_damaged_record_is_an_error_after_the_rest(ask, scribe):
    scribe.write(b"{nonsense}")
    scribe.request(path="/after")
    done = ask("", exits=2)
    assert "/after" in done.out
    assert "record 2 of 00000001-" in done.err
    with pytest.raises(exeat.ExeatError, match="is damaged"):
        list(exeat.audit_rows())


@pytest.mark.slow
@pytest.mark.parametrize("options", [["-n", "1"], ["--since", "2026-03-01T12:00:30"]])
def test_follow(scribe, home, options):
    scribe.request(path="/too old")
    scribe.now += 60
    scribe.request(path="/old")
    command = [*EXEAT, "audit", "--follow", "--format", "jsonl", "--decision", "allow", *options]
    with subprocess.Popen(command, env=environ(home), cwd=home, stdout=subprocess.PIPE) as process:
        try:
            seen = [json.loads(process.stdout.readline())]
            long = scribe.decision(path="/long")
            scribe.request(code="not_allowed")
            scribe.request(path="/short")
            seen.append(json.loads(process.stdout.readline()))
            scribe.outcome(long)
            seen.append(json.loads(process.stdout.readline()))
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stdout.read()) == (130, b"")
    assert [row["path"] for row in seen] == ["/old", "/short", "/long"]


@pytest.mark.slow
def test_progress_is_shown_on_a_terminal(home):
    fill(home, 500)
    script = (
        "import exeat.auditing.asking as asking, exeat.cli as cli;"
        "asking.QUIET_SECONDS = 0; cli.main(['audit', 'reindex'])"
    )
    reader, terminal = pty.openpty()
    run = {"env": environ(home), "cwd": home, "timeout": 60, "check": True}
    subprocess.run([sys.executable, "-c", script], stderr=terminal, stdout=terminal, **run)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(reader, "rb", buffering=0) as screen:
        while piece := screen.read(4096):
            shown += piece
    assert b"indexing the log: 500 of 500 records (100%)\r\x1b[Kthe index was built" in shown


@pytest.mark.slow
def test_a_read_only_state_folder_answers(ask, home, tmp_path):
    fill(home, 100)
    ask("")
    fill(home, 100, seed=1)  # so that the index is behind
    jail = [program("bwrap"), "--dev-bind", "/", "/", "--ro-bind", home, home]
    done = subprocess.run(
        [*jail, *EXEAT, "audit", "--format", "jsonl"],
        env=environ(home),
        cwd=tmp_path,
        capture_output=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == ask.rows("")
