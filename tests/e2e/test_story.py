"""The main job, with nothing stood in for: real clients, a real sandbox, Vault and git."""

import base64
import gzip
import json
import re
import secrets
import sys
from textwrap import dedent
from urllib.parse import quote

import pytest

from tests.support.git import GitServer, password_of
from tests.support.programs import program
from tests.support.serve import Project
from tests.support.upstream import Upstream, chunked_reply, reply
from tests.support.vault import VaultServer

pytestmark = pytest.mark.slow

TOKEN = f"ghp_{secrets.token_hex(18)}"  # new each time, so that no file has it by chance
CONFIG = """\
version: 1
project: acme-app
secrets:
  github:
    source: vault:secret/agents/github#token
    env: GITHUB_TOKEN
    hosts: [API, FORGE]
    git: true
agents:
  lead:
    allow:
      - {host: API, LOCAL, methods: [GET], paths: [/repos/acme/**]}
      - {host: API, LOCAL, methods: [POST], paths: [/repos/acme/app/pulls]}
      - {host: FORGE, LOCAL, git: {repos: [acme/app], push: [refs/heads/agent/**]}}
    deny:
      - {host: API, paths: [/repos/acme/payroll/**]}
    secrets: [github]
    budget: {bytes: 5MB, per: total}
  reviewer:
    parent: lead
    allow:
      - {host: API, LOCAL, methods: [GET], paths: [/repos/acme/**]}
      - {host: FORGE, LOCAL, git: {repos: [acme/app]}}
    secrets: [github]
    budget: {bytes: 2MB, per: total}
upstream:
  ca_file: CA_FILE
  hosts: {api.test: 127.0.0.1, git.test: 127.0.0.1}
"""


class Story:
    def __init__(self, folder, ca, vault, api, forge):
        self.api, self.forge, self.vault = api, forge, vault
        self._words = {
            "API": f"api.test:{api.port}",
            "FORGE": f"git.test:{forge.port}",
            "LOCAL": "addresses: [127.0.0.1]",
            "CA_FILE": str(ca.file),
        }
        self.project = Project(folder, self.fill(CONFIG), env=vault.environ)
        self.work = self.project.work
        (folder / "user/.gitconfig").write_text("[user]\nname = The User\nemail = user@git.test\n")

    def fill(self, text):
        return re.sub(rf"\b({'|'.join(self._words)})\b", lambda word: self._words[word[0]], text)

    def run(self, agent, *command):
        return self.project.exeat("run", "--agent", agent, "--", *map(self.fill, command))

    def shell(self, agent, script):
        """A script that must succeed. In it, `api` is curl with the token."""
        api = 'api() { curl -sS -H "Authorization: Bearer $GITHUB_TOKEN" "$@"; }\n'
        done = self.run(agent, "sh", "-ec", api + dedent(script))
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def listing(self, command):
        done = self.project.exeat(command, "--format", "jsonl")
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def used(self):
        return {account["agent"]: account["bytes_used"] for account in self.listing("budget")}


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with VaultServer(tmp_path_factory.mktemp("vault")) as vault:
        vault.put("secret/agents/github", token=TOKEN)
        yield vault


@pytest.fixture
def story(tmp_path, ca, vault):
    program("curl")
    with (
        Upstream(ca.server_context("api.test")) as api,
        GitServer(tmp_path / "forge", ca.server_context("git.test"), TOKEN) as forge,
    ):
        forge.create("acme/app", {"README.md": "private\n"})
        yield Story(tmp_path, ca, vault, api, forge)


def spellings(secret):
    raw = secret.encode()
    forms = {raw, raw[-16:], quote(secret, safe="").encode(), secret.encode("utf-16-le")}
    forms |= {raw.hex().encode(), raw.hex().upper().encode()}
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        forms |= {encode(bytes(offset) + raw)[4:-4] for offset in range(3)}
    return forms


def holding(secret, places):
    """The names of the places that hold the secret, in any spelling."""
    forms = spellings(secret)
    return [name for name, content in places.items() if any(form in content for form in forms)]


def test_the_reviewer_works_with_a_token_that_it_never_holds(story):
    fetch = """
        import os, sys, urllib.request
        headers = {"Authorization": "Bearer " + os.environ["GITHUB_TOKEN"]}
        print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], None, headers)).read())
    """
    clone = story.run("reviewer", "git", "clone", "https://FORGE/acme/app")
    curl = story.shell("reviewer", "api https://API/repos/acme/app/issues")
    python = story.run("reviewer", sys.executable, "-c", dedent(fetch), "https://API/repos/acme/a")

    assert clone.returncode == 0, clone.stderr
    assert (story.work / "app/README.md").read_text() == "private\n"
    assert (curl.stdout, python.stdout) == ("ok", "b'ok'\n")
    assert password_of(story.forge.requests[-1]) == TOKEN
    assert [request["Authorization"] for request in story.api.requests] == [f"Bearer {TOKEN}"] * 2

    rows = story.listing("audit")
    assert [(row["method"], row["path"]) for row in rows] == [
        (request.method, request.target.partition("?")[0])
        for request in story.forge.requests + story.api.requests
    ]
    assert {(row["agent"], row["decision"]) for row in rows} == {("lead/reviewer", "allow")}
    assert (rows[-1]["status"], rows[-1]["secrets"]) == (200, ["github"])
    assert "/repos/acme/app/issues" in story.project.exeat("audit").stdout
    assert story.project.exeat("audit verify").returncode == 0

    wires = story.forge.connections + story.api.connections
    carried = sum(len(wire.received) + wire.sent for wire in wires)
    assert sum(row["bytes_sent"] + row["bytes_received"] for row in rows) == carried
    assert story.used() == {"lead": carried, "lead/reviewer": carried}


def test_no_trace_of_the_token_is_in_the_sandbox_the_replies_or_the_state(story):
    def echo(request, _wire):
        said = request["Authorization"]
        body = f"you said {said}, or {base64.b64encode(said.encode()).decode()}\n".encode()
        match request.target.rpartition("/")[2]:
            case "split":
                return chunked_reply([bytes([byte]) for byte in body])
            case "gzip":
                return reply(gzip.compress(body), headers={"Content-Encoding": "gzip"})
        return reply(body, headers={"X-Said": said})

    story.api.answer = echo
    script = r"""
        mkdir found; cd found
        GIT_TRACE_CURL=$PWD/git GIT_TRACE_REDACT=0 git clone -q https://FORGE/acme/app ../app
        api -i https://API/repos/acme/plain >plain
        api -i https://API/repos/acme/split >split
        curl -si -u "user:$GITHUB_TOKEN" https://API/repos/acme/plain >basic
        api -i --compressed https://API/repos/acme/gzip >gzip || true
        api -i https://API/repos/acme/payroll/all >refused
        echo url=https://FORGE | git credential fill >credential
        env >environment
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/self/mountinfo >proc || true
        find /etc /run /tmp /var /home /dev/shm -name .tools -prune -o \
            -type f -exec cat {} + >files || true
    """
    done = story.shell("reviewer", script)
    found = {path.name: path.read_bytes() for path in (story.work / "found").iterdir()}
    placeholder = re.search(rb"GITHUB_TOKEN=(ghp_\w{36})\n", found["environment"])[1].decode()

    # The search finds what is there: the placeholder inside, and the token upstream.
    assert {"environment", "proc", "credential", "git"} <= {*holding(placeholder, found)}
    assert b"BEGIN CERTIFICATE" in found["files"]
    heard = {"api": story.api.received, "forge": story.forge.received}
    assert (holding(TOKEN, heard), holding(placeholder, heard)) == (["api", "forge"], [])
    assert all(b"you said Bearer ****" in found[name] for name in ("plain", "split"))
    assert story.project.row(path="/repos/acme/gzip").code == "secret_echoed"

    places = {"output": (done.stdout + done.stderr).encode()}
    for command in ("audit --format jsonl", "audit verify", "budget"):
        told = story.project.exeat(command)
        places[command] = (told.stdout + told.stderr).encode()
    for folder in (story.work, story.project.home, story.project.folder / "user"):
        places |= {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert holding(TOKEN, places) == []
    assert holding(story.vault.token, places) == []


def test_the_lead_pushes_its_own_branches_from_an_ssh_remote_as_the_user(story):
    main = story.forge.refs("acme/app")["refs/heads/main"]
    script = """
        git clone -q git@git.test:acme/app.git; cd app
        git ls-remote ssh://git@git.test/acme/app.git main
        git commit -q --allow-empty -m Change
        git push -q origin HEAD:agent/x
        if git push origin HEAD:main; then exit 1; fi
        if git push origin HEAD:agent/y HEAD:main; then exit 1; fi
    """
    done = story.shell("lead", script)
    assert done.stdout.split() == [main, "refs/heads/main"]
    refs = story.forge.refs("acme/app")
    assert (sorted(refs), refs["refs/heads/main"]) == (
        ["refs/heads/agent/x", "refs/heads/main"],
        main,
    )
    author = story.forge.git("acme/app", "log", "-1", "--format=%an <%ae>", "agent/x")
    assert author == "The User <user@git.test>"
    assert "no rule of lead allows pushing refs/heads/main" in done.stderr


def test_the_reviewer_cannot_push(story):
    script = """
        git clone -q https://FORGE/acme/app; cd app
        if git push origin HEAD:agent/x; then exit 1; fi
    """
    assert "no rule of lead/reviewer allows pushing" in story.shell("reviewer", script).stderr
    assert b"git-receive-pack" not in story.forge.received
    assert list(story.forge.refs("acme/app")) == ["refs/heads/main"]


def test_a_child_that_claims_more_gets_its_parents_limits(story):
    greedy = """\
  greedy:
    parent: lead
    allow: [{host: API, LOCAL}]
    secrets: [github]
    budget: {bytes: 1GB, per: total}
upstream:"""
    story.project.write(story.fill(CONFIG.replace("upstream:", greedy)))
    story.api.answer = lambda request, _: reply(bytes(6_000_000 if "big" in request.target else 1))
    script = r"""
        try() { api -o /dev/null -w '%{http_code}\n' "$@"; }
        try https://API/repos/acme/app
        try https://API/repos/acme/app -X DELETE
        try https://API/repos/other/app
        try https://API/repos/acme/payroll/all
        if try https://API/repos/acme/big >&2; then echo whole; fi
    """
    done = story.shell("greedy", script)
    assert done.stdout.split()[:4] == ["200", "403", "403", "403"]
    assert "warning" in done.stderr and "greedy" in done.stderr
    assert [request.target for request in story.api.requests] == [
        "/repos/acme/app",
        "/repos/acme/big",
    ]
    assert story.project.row(path="/repos/acme/big").code == "budget_spent"
    assert "whole" not in done.stdout
    used = story.used()
    assert 0 < used["lead/greedy"] == used["lead"] <= 5_000_000


@pytest.mark.parametrize(
    ("script", "what"),
    [
        ("api --fail -X PUT https://API/repos/acme/app/topics", "PUT API/repos/acme/app/topics"),
        ("git clone https://FORGE/acme/docs", "fetching FORGE/acme/docs"),
    ],
    ids=["request", "clone"],
)
def test_the_closing_summary_gives_a_rule_that_works_when_pasted(story, script, what):
    story.forge.create("acme/docs", {"index.md": "docs\n"})
    summary = story.shell("reviewer", f"if {script}; then exit 1; fi").stderr
    assert "exeat: 1 request refused" in summary
    assert story.fill(f"not_allowed: no rule of lead allows {what}") in summary
    rule = re.search(r"add to the allow rules of lead and reviewer: (.*)", summary)[1]

    story.project.write(story.fill(CONFIG).replace("allow:\n", f"allow:\n      - {rule}\n"))
    assert "refused" not in story.shell("reviewer", script).stderr
