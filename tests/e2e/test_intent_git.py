"""Real git and git-lfs against `git http-backend`, where fetches and pushes share a host."""

import gzip
import hashlib
import itertools
import random
import subprocess

import pytest

from tests.support.intents import HOST, serving
from tests.support.lfs import LfsServer
from tests.support.programs import program, wait_until

pytestmark = pytest.mark.slow

RULES = {
    "allow": [
        {"git": {"repos": ["acme/*"], "push": ["refs/heads/agent/**"]}},
        {"git": {"repos": ["acme/*"], "push": ["refs/tags/v*"], "actions": ["create"]}},
        {"git": {"repos": ["vendor/*"]}},
    ],
    "deny": [
        {"git": {"repos": ["acme/*"], "push": ["refs/heads/agent/kept"], "actions": "delete"}}
    ],
}
REGO = """
deny contains sprintf("%s of %s is frozen", [update.ref, input.request.git.repo]) if {
    some update in input.request.git.refs
    endswith(update.ref, "/frozen")
}
"""
PUSH_TYPE = {"Content-Type": "application/x-git-receive-pack-request"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def forge(tmp_path_factory, ca):
    program("opa")
    folder = tmp_path_factory.mktemp("git")
    with (
        LfsServer(folder / "forge", ca.server_context(HOST)) as forge,
        serving(folder, ca, forge.port, REGO, **RULES) as forge.served,
    ):
        yield forge


class Clone:
    """A new repository on the forge, and a place to clone it."""

    def __init__(self, forge, folder, owner):
        self.forge, self.folder, self.name = forge, folder, f"{owner}/app{next(_numbers)}"
        self.url = f"{forge.served.url}/{self.name}.git"
        forge.create(self.name, {"README.md": "hello\n"})
        forge.requests.clear()
        (folder / ".gitconfig").write_text("[user]\nname = Agent\nemail = a@git.test\n")
        (folder / "clone").mkdir()

    def git(self, line, succeeds=True):
        """All that git printed."""
        done = subprocess.run(
            [program("git"), *line.split()],
            cwd=self.folder / "clone",
            env=self.forge.served.environ | {"HOME": str(self.folder), "GIT_TERMINAL_PROMPT": "0"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout + done.stderr

    def commit(self, name="data", size=100):
        content = random.Random(next(_numbers)).randbytes(size)
        (self.folder / "clone" / name).write_bytes(content)
        self.git("add --all")
        self.git("-c core.compression=0 commit -m Change")
        return content

    @property
    def refs(self):
        return set(self.forge.refs(self.name)) - {"refs/heads/main"}

    @property
    def pushes(self):
        """Not the empty one with which git probes before a large push."""
        posts = (each for each in self.forge.requests if each.target.endswith("/git-receive-pack"))
        return [each for each in posts if each["Content-Length"] != "4"]


@pytest.fixture
def app(forge, tmp_path):
    clone = Clone(forge, tmp_path, "acme")
    clone.git(f"clone {clone.url} .")
    return clone


def test_a_push_goes_to_the_agents_branch_and_not_to_main(app):
    before = app.forge.refs(app.name)["refs/heads/main"]
    app.commit()
    said = app.git("push origin HEAD:main", succeeds=False)
    assert "! [remote rejected] HEAD -> main (exeat: not_allowed)" in said
    assert "remote: exeat: no rule of a allows pushing refs/heads/main to service.test" in said
    assert "push: [refs/heads/main]" in said
    assert app.pushes == []
    app.git("push origin HEAD:agent/x")
    assert app.refs == {"refs/heads/agent/x"}
    assert app.forge.refs(app.name)["refs/heads/main"] == before


def test_one_refused_ref_stops_the_whole_push(app):
    said = app.git("push origin HEAD:agent/a HEAD:release HEAD:agent/b", succeeds=False)
    assert said.count("[remote rejected]") == 3
    assert (app.refs, app.pushes) == (set(), [])
    app.git("tag v1")
    app.git("push --atomic origin HEAD:agent/a HEAD:agent/b v1")  # under two rules at once
    assert app.refs == {"refs/heads/agent/a", "refs/heads/agent/b", "refs/tags/v1"}


def test_a_tag_may_be_made_but_not_moved_or_deleted(app):
    app.git("tag -a v1 -m First")
    app.git("push origin v1")
    made = app.forge.refs(app.name)
    app.git("tag -fa v1 -m Second")
    assert "not_allowed" in app.git("push --force origin v1", succeeds=False)
    assert "not_allowed" in app.git("push origin :v1", succeeds=False)
    assert app.forge.refs(app.name) == made


def test_a_deny_rule_keeps_one_branch_from_deletion(app):
    app.git("push origin HEAD:agent/kept HEAD:agent/spare")
    assert "denied_by_rule" in app.git("push --delete origin agent/kept", succeeds=False)
    app.git("push --delete origin agent/spare")
    assert app.refs == {"refs/heads/agent/kept"}


def test_the_teams_rego_reads_the_refs(app):
    said = app.git("push origin HEAD:agent/frozen", succeeds=False)
    assert f"remote: exeat: refs/heads/agent/frozen of {app.name} is frozen" in said
    assert app.pushes == []


@pytest.mark.parametrize("version", [0, 2])
def test_both_protocols_fetch_and_a_shallow_clone_pushes(forge, tmp_path, version):
    app = Clone(forge, tmp_path, "acme")
    forge.git(app.name, "config", "receive.shallowUpdate", "true")
    app.git(f"-c protocol.version={version} clone --depth 1 {app.url} .")
    assert forge.requests[-1]["Git-Protocol"] == ("version=2" if version else None)
    app.commit()
    app.git(f"-c protocol.version={version} push origin HEAD:agent/x")
    assert b"shallow " in app.pushes[0].body
    assert app.refs == {"refs/heads/agent/x"}


def test_many_refs_push_and_a_compressed_fetch_brings_them_back(app):
    app.git("push origin " + " ".join(f"HEAD:agent/{number}" for number in range(200)))
    assert len(app.refs) == 200
    app.git(f"clone --bare {app.url} again")
    assert app.forge.requests[-1]["Content-Encoding"] == "gzip"


@pytest.mark.parametrize(("ref", "status"), [("refs/heads/agent/x", 200), ("refs/heads/main", 403)])
def test_a_compressed_push_is_read(app, ref, status):
    app.git("push origin HEAD:agent/x")
    line = f"{app.forge.refs(app.name)[ref]} {'0' * 40} {ref}\0 report-status".encode()
    body = gzip.compress(b"%04x%b0000" % (len(line) + 4, line))
    headers = PUSH_TYPE | {"Content-Encoding": "gzip"}
    answer = app.forge.served.http.post(
        f"{app.url}/git-receive-pack", content=body, headers=headers
    )
    assert answer.status_code == status
    assert app.refs == (set() if status == 200 else {"refs/heads/agent/x"})


def test_a_push_that_cannot_be_read_is_refused(app):
    url = f"{app.url}/git-receive-pack"
    answer = app.forge.served.http.post(url, content=b"000epush-cert\n0000", headers=PUSH_TYPE)
    assert (answer.json()["code"], app.pushes) == ("uninspectable_body", [])


def test_a_large_push_is_refused_readably_and_then_goes_through(app):
    app.git("config core.compression 0")
    app.commit(size=20_000_000)
    said = app.git("push origin HEAD:main", succeeds=False)
    assert "! [remote rejected] HEAD -> main (exeat: not_allowed)" in said
    assert "RPC failed" not in said
    assert app.pushes == []
    app.git("push origin HEAD:agent/x")
    assert len(app.pushes[0].body) > 20_000_000
    assert app.refs == {"refs/heads/agent/x"}


def test_the_pack_streams(app):
    line = f"{'0' * 40} {'1' * 40} refs/heads/agent/x\0 report-status".encode()

    def body():
        yield b"%04x%b0000PACK" % (len(line) + 4, line)
        wait_until(lambda: app.pushes, "the forge to hear of a push that has not ended")
        yield b"the rest"

    app.forge.served.http.post(f"{app.url}/git-receive-pack", content=body(), headers=PUSH_TYPE)
    assert app.pushes[0].body.endswith(b"PACKthe rest")


def test_a_refused_clone_says_why(forge, tmp_path):
    private = Clone(forge, tmp_path, "payroll")
    said = private.git(f"clone {private.url} .", succeeds=False)
    assert f"remote: exeat: no rule of a allows fetching {HOST}:{forge.port}/{private.name}" in said
    assert forge.requests == []


def test_a_reader_clones_but_cannot_push(forge, tmp_path):
    library = Clone(forge, tmp_path, "vendor")
    library.git(f"clone {library.url} .")
    said = library.git("push origin HEAD:agent/x", succeeds=False)
    assert "remote: exeat: no rule of a allows pushing to" in said
    assert library.refs == set()


def test_large_files_follow_the_right_to_push(app):
    program("git-lfs")
    app.git("lfs install")
    app.git("lfs track *.bin")
    content = app.commit("model.bin", 2_000_000)
    app.git("push origin HEAD:agent/x")
    assert app.forge.objects == {hashlib.sha256(content).hexdigest(): content}

    library = f"vendor/{app.name.partition('/')[2]}.git"
    (app.forge.folder / "vendor").mkdir(exist_ok=True)
    (app.forge.folder / library).symlink_to(app.forge.folder / f"{app.name}.git")
    app.git(f"clone --branch agent/x {app.forge.served.url}/{library} ../reader")
    assert (app.folder / "reader/model.bin").read_bytes() == content

    app.commit("other.bin")
    app.git(f"remote add library {app.forge.served.url}/{library}")
    said = app.git("-c lfs.locksverify=false lfs push --all library main", succeeds=False)
    assert "exeat: no rule of a allows pushing to" in said
    upload = app.forge.served.http.put(f"/{library}/info/lfs/objects/{'a' * 64}", content=b"x")
    assert (upload.status_code, len(app.forge.objects)) == (403, 1)
