import gzip

import pytest

from policies.errors import Code, Refusal
from policies.questions import Git, RefUpdate
from sidecar.gate.git import MAX_COMMANDS, read_push, recognise
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import parse_request

PUSH = Git("acme/app", "push", "POST", None)
NONE, OLD, NEW = b"0" * 40, b"a" * 40, b"b" * 40


def step(target):
    return recognise(
        parse_request(RequestHead(b"GET", f"https://a.test{target}".encode(), []), 9999)
    )


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/acme/app.git/info/refs?service=git-upload-pack", Git("acme/app", "fetch", "GET")),
        ("/acme/app/info/refs?service=git%2Dreceive-pack", Git("acme/app", "push", "GET")),
        ("/a/b/c.git/git-upload-pack", Git("a/b/c", "fetch", "POST")),
        ("/acme/app.git/git-receive-pack", PUSH),
        ("/acme/app.GIT//%47it-receive-pack/", PUSH),
        ("/acme/app/info/refs", Git("acme/app", "other", "GET")),
        ("/a/info/refs?service=git-upload-pack&service=git-receive-pack", Git("a", "other", "GET")),
        ("/acme/app.git/HEAD", Git("acme/app", "other", "GET")),
        ("/acme/app/objects/ab/cdef", Git("acme/app", "other", "GET")),
        ("/repos/acme/app/git/refs", None),
        ("/acme/app", None),
    ],
)
def test_what_a_request_asks_of_git(target, expected):
    assert step(target) == expected


@pytest.mark.parametrize(
    "target", ["/acme/app/../vault/git-upload-pack", "/acme/app/git-receive-pack;x", "/a%2Fb.git/x"]
)
def test_a_path_that_git_could_read_two_ways_is_refused(target):
    with pytest.raises(Refusal) as caught:
        step(target)
    assert caught.value.code is Code.AMBIGUOUS_PATH


def packet(*words):
    line = b" ".join(words)
    return b"%04x%b" % (len(line) + 4, line)


COMMANDS = (
    packet(b"shallow", OLD + b"\n")
    + packet(NONE, NEW, b"refs/heads/new\0 report-status side-band-64k")
    + packet(OLD, NEW, "refs/heads/é\n".encode())
    + packet(b"a" * 64, b"0" * 64, b"refs/tags/v1")
    + b"0000"
)
UPDATES = (
    RefUpdate("refs/heads/new", "create"),
    RefUpdate("refs/heads/é", "update"),
    RefUpdate("refs/tags/v1", "delete"),
)


async def refs_of(body, encoding=b"", *, trickle=False):
    async def prefix(size):
        assert size <= 2 * MAX_COMMANDS
        return body[:size] if trickle else body

    return (await read_push(PUSH, encoding, prefix)).updates


whole_and_byte_by_byte = pytest.mark.parametrize("trickle", [False, True])


@whole_and_byte_by_byte
async def test_the_refs_of_a_push(trickle):
    assert await refs_of(COMMANDS + b"PACK", trickle=trickle) == UPDATES
    assert await refs_of(gzip.compress(COMMANDS + b"PACK"), b"GZIP", trickle=trickle) == UPDATES
    assert await refs_of(b"0000", trickle=trickle) == ()  # git's probe before a large push


async def test_it_does_not_wait_for_the_pack():
    async def prefix(size):
        assert size <= len(COMMANDS), "this would wait for a client that has paused"
        return COMMANDS[:size]

    assert (await read_push(PUSH, b"", prefix)).updates == UPDATES


UNREADABLE = {
    "empty": b"",
    "no flush": COMMANDS[:-4],
    "signed": packet(b"push-cert\0 report-status") + COMMANDS,
    "delimiter": b"0001" + COMMANDS,
    "odd length": b"0x05a" + COMMANDS,
    "short id": packet(OLD[1:], NEW, b"refs/heads/a") + b"0000",
    "no refs/": packet(OLD, NEW, b"HEAD") + b"0000",
    "dots": packet(OLD, NEW, b"refs/heads/agent/../main") + b"0000",
    "two lines": packet(OLD, NEW, b"refs/heads/a\n" + OLD, NEW, b"refs/heads/main") + b"0000",
    "not UTF-8": packet(OLD, NEW, b"refs/heads/\xff") + b"0000",
}


@whole_and_byte_by_byte
@pytest.mark.parametrize("body", UNREADABLE.values(), ids=UNREADABLE)
async def test_refs_that_cannot_be_read_stay_unknown(body, trickle):
    assert await refs_of(body, trickle=trickle) is None


async def test_an_encoding_cannot_hide_refs_or_exhaust_memory():
    endless = packet(OLD, NEW, b"refs/heads/" + b"a" * 200) * (MAX_COMMANDS // 200)
    assert await refs_of(COMMANDS, b"br") is None
    assert await refs_of(COMMANDS, b"gzip") is None
    assert await refs_of(gzip.compress(endless + b"0000"), b"gzip") is None
    assert await refs_of(endless) is None
