"""git rules, against the pkt-lines themselves (gitprotocol-pack(5))."""

import gzip
import os

import pytest

from tests.conformance.harness.doors import doors
from tests.support.programs import wait_until

ZERO, OLD, NEW = "0" * 40, "a" * 40, "b" * 40
PUSH = "/acme/app.git/git-receive-pack"
PACK = b"PACK" + os.urandom(100_000)
MINE = "refs/heads/agent/fix"


def packet(text):
    return b"%04x%b" % (len(text.encode()) + 4, text.encode())


def commands(*refs, old=OLD, new=NEW):
    lines = [f"{old} {new} {ref}" for ref in refs]
    lines[0] += "\0 report-status side-band-64k"
    return b"".join(map(packet, lines)) + b"0000"


def test_a_fetch_needs_its_repository(gate, world, api):
    client = gate.open(world.git)
    for repository, status in (("acme/docs.git", 200), ("acme/docs", 200), ("acme/doc.git", 403)):
        assert client.get(f"/{repository}/info/refs?service=git-upload-pack").status == status
        assert (
            client.request("POST", f"/{repository}/git-upload-pack", body=b"0000").status == status
        )
    assert len(api.requests) == 4


def test_a_git_rule_allows_nothing_else_on_its_host(gate, world):
    client = gate.open(world.git)
    for path in (
        *("/acme/app", "/acme/app/settings", "/acme/app.git/HEAD", "/acme/app.git/info/refs"),
        "/acme/app.git/../payroll.git/info/refs?service=git-upload-pack",
        "/acme/docs.git/info/refs?service=git-receive-pack",
        "/acme/docs.git/info/refs?service=git-upload-pack&service=git-receive-pack",
    ):
        assert client.get(path).status in (400, 403), path
    answer = client.request("POST", "/acme/docs.git/git-receive-pack", body=commands(MINE))
    assert gate.refusal(answer) == "not_allowed"
    assert not world.dialled


ALLOWED = {
    "one": commands(MINE) + PACK,
    "several": commands(*(f"refs/heads/agent/{number}" for number in range(1500))) + PACK,
    "create": commands(MINE, old=ZERO) + PACK,
    "delete": commands(MINE, new=ZERO),
    "sha256": commands(MINE, old="a" * 64, new="b" * 64) + PACK,
    "shallow": packet(f"shallow {OLD}\n") + commands(MINE) + PACK,
    "probe": b"0000",
}


@pytest.mark.parametrize("body", ALLOWED.values(), ids=ALLOWED)
def test_a_push_to_allowed_refs_arrives_whole(gate, world, api, body):
    assert gate.request(world.git, "POST", PUSH, gate.bearer, body).status == 200
    assert api.requests[0].body == body


REFUSED = {
    "main": (commands("refs/heads/main"), "not_allowed"),
    "second": (commands(MINE, "refs/heads/main"), "not_allowed"),
    "last-of-many": (commands(*[MINE] * 1500, "refs/tags/v1"), "not_allowed"),
    "delete": (commands("refs/heads/main", new=ZERO), "not_allowed"),
    "near-miss": (commands("refs/heads/agents/x"), "not_allowed"),
    "denied": (commands(MINE, "refs/heads/agent/KEEP"), "denied_by_rule"),
    "dots": (commands("refs/heads/agent/../main"), "uninspectable_body"),
    "two-in-a-line": (commands(f"{MINE}\n{OLD} {NEW} refs/heads/main"), "uninspectable_body"),
    "not-hex": (b"zzzz" + commands(MINE), "uninspectable_body"),
    "signed-size": (b"+" + commands(MINE)[1:], "uninspectable_body"),
    "delimiter": (
        commands(MINE)[:-4] + b"0001" + commands("refs/heads/main"),
        "uninspectable_body",
    ),
    "no-flush": (commands(MINE)[:-4], "uninspectable_body"),
    "signed": (packet("push-cert\0 report-status") + commands(MINE), "uninspectable_body"),
    "empty": (b"", "uninspectable_body"),
}


@pytest.mark.parametrize(("body", "code"), REFUSED.values(), ids=REFUSED)
def test_a_push_with_any_other_ref_or_an_unreadable_one_is_refused(gate, world, body, code):
    assert gate.refusal(gate.request(world.git, "POST", PUSH, gate.bearer, body)) == code
    assert not world.dialled


def test_a_compressed_push_is_read(gate, world, api):
    def push(body, encoding="gzip"):
        return gate.request(world.git, "POST", PUSH, {"Content-Encoding": encoding}, body)

    mine, main = commands(MINE), commands("refs/heads/main")
    assert gate.refusal(push(gzip.compress(main + PACK))) == "not_allowed"
    assert push(gzip.compress(mine[:-4]) + gzip.compress(main)).status in (400, 403)
    assert gate.refusal(push(mine, "br")) == gate.refusal(push(mine)) == "uninspectable_body"
    assert not world.dialled

    assert push(body := gzip.compress(mine + PACK)).status == 200
    assert api.requests[0].body == body


@pytest.mark.parametrize(("ref", "status"), [(MINE, 200), ("refs/heads/main", 403)])
def test_commands_that_come_in_pieces_are_read_to_their_end(gate, world, api, ref, status):
    body, other = commands(MINE, ref), gate.open(world.plain)
    client = gate.open(world.git)
    client.start("POST", PUSH, has_body=True)
    for piece in (body[:2], body[2:60], body[60:-10], body[-10:-1]):
        client.send(piece)
        other.get()  # the sidecar has now read that piece
    assert not api.connections
    client.send(body[-1:])
    if status == 200:
        wait_until(lambda: api.requests, "the push to begin before its pack is made")
        client.send(PACK)
        client.finish()

    assert client.read_head().status == status
    assert [sent.body for sent in api.requests] == ([body + PACK] if status == 200 else [])


def test_a_push_that_expects_100_continue_is_asked_for_its_commands(gate, world, api):
    client = gate.open(world.git)
    client.start("POST", PUSH, {"Expect": "100-continue"}, has_body=True)

    assert client.read_any_head().status == 100
    client.send(commands(MINE))
    client.finish()

    assert client.read_head().status == 200
    assert gate.row(path=PUSH).detail["git"]["refs"] == [{"ref": MINE, "action": "update"}]


@doors(ways=["connect"])
def test_the_commands_of_a_push_have_a_limit(gate, world):
    endless = commands(*[MINE] * 25_000)

    assert gate.refusal(gate.request(world.git, "POST", PUSH, body=endless)) == "uninspectable_body"
    assert not world.dialled


@doors(ways=["connect"])
def test_a_denied_ref_holds_where_the_whole_host_is_allowed(gate, world):
    gate.configure(world.config(lead={"allow": [world.git.rule()]}))
    body = commands("refs/heads/agent/keep")
    for path in (
        *(PUSH, "/acme/app/git-receive-pack", "/ACME/App.git/git-receive-pack", f"{PUSH}/"),
        *("/acme/%61pp.git/git%2dreceive-pack", "/acme//app.git/git-receive-pack", f"{PUSH};x"),
        *("/x/../acme/app.git/git-receive-pack", "/acme/app/.git/git-receive-pack"),
        "/acme/app.git//git-receive-pack",
    ):
        assert gate.request(world.git, "POST", path, body=body).status in (400, 403), path
    assert not world.dialled
