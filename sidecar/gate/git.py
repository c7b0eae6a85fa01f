"""Reads git's HTTP protocol far enough to know the repository, and the refs that a push changes.

See gitprotocol-http(5), gitprotocol-pack(5) and Git LFS's batch and locking APIs.
"""

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import unquote_plus

from policies.errors import Code, Refusal
from policies.questions import Git, RefUpdate
from sidecar.gate import bodies, git_wording
from sidecar.gate.bodies import Prefix
from sidecar.gate.parse import Request

MAX_COMMANDS = 1024 * 1024  # bytes before the pack: about ten thousand refs

type _Listener = Callable[[set[bytes]], None]

_HINT = re.compile(r"(?i)git|/info/|/objects/")
_STEP = re.compile(r"(?i)/(.+?)(?:\.git)?(?<!/)/++(info/+refs|git-(?:upload|receive)-pack)/*")
_LFS = re.compile(
    r"/(.+?)\.git/(?:info/lfs|gitlab-lfs)/"
    r"(objects/batch|(?:objects/)?verify|objects/[0-9a-f]{64}(?:/\w+)?"
    r"|locks(?:/verify|/\w+/unlock)?)"
)
_FILES = re.compile(r"(?i)/(.+?)(?:\.git/.*|/info/lfs/.*|/objects/(?:info|pack|[0-9a-f]{2})/.*)")
_REPORTS = {b"report-status", b"report-status-v2"}
_GZIP = (b"gzip", b"x-gzip")
_LENGTH = re.compile(rb"[0-9a-fA-F]{4}")
_OBJECT = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(_OBJECT + b" " + _OBJECT + rb" (refs/[^\x00-\x20\x7f~^:?*[\\]+)")
_SHALLOW = re.compile(b"shallow " + _OBJECT)


def recognise(request: Request) -> Git | None:
    """What the request asks of git, if anything. `updates` is None where the body must be read."""
    paths = request.readings
    if len(paths) == 1 and not _HINT.search(paths[0]):
        return None
    found = {_step(path, request) for path in paths}
    if len(found) > 1:
        raise Refusal(
            Code.AMBIGUOUS_PATH,
            "the path can be read as more than one git request",
            "use the repository's plain URL",
        )
    step = found.pop()
    if step and _is_from(request, b"git/"):
        request.wording = git_wording.as_text
    elif step and _is_from(request, b"git-lfs/"):
        request.wording = git_wording.as_lfs_error
    return step


async def read_body(git: Git, request: Request, prefix: Prefix) -> Git:
    """Fill in what the body says. If that can't be read, it stays a push of unknown refs."""
    if request.readings[0].endswith("/objects/batch"):
        return await _read_batch(git, request, prefix)
    offered: set[bytes] = set()
    git = await read_push(git, request.content_encoding, prefix, offered.update)
    if git.updates and _is_from(request, b"git/") and offered & _REPORTS:
        request.wording = partial(git_wording.as_push_report, git.updates, offered)
    return git


async def read_push(
    git: Git, encoding: bytes, prefix: Prefix, on_capabilities: _Listener | None = None
) -> Git:
    """The refs, from the commands that open the body. The pack that follows is left to stream."""
    wanted, seen = 4, 0
    with suppress(ValueError, zlib.error):
        commands = _Commands(encoding.lower())
        while not commands.feed((data := await prefix(wanted))[seen:]):
            if (seen := len(data)) < wanted or seen > MAX_COMMANDS:
                return git
            # Ask for little more, since a client may pause before the pack; but not byte by byte.
            wanted = seen + 1 + seen // 1024
        if on_capabilities:
            on_capabilities(commands.capabilities)
        return git._replace(updates=tuple(commands.updates))
    return git


async def _read_batch(git: Git, request: Request, prefix: Prefix) -> Git:
    try:
        document = bodies.read_json(request, await bodies.whole_body(request, prefix))
        operation = bodies.members(document, ("operation",)).get("operation")
    except bodies.Unreadable:
        return git
    if operation == "download":
        return git._replace(service="fetch", updates=())
    return git._replace(updates=()) if operation == "upload" else git


def _step(path: str, request: Request) -> Git | None:
    if lfs := _LFS.fullmatch(path):
        return _lfs_step(lfs[1], lfs[2], request.methods[0])
    if not (step := _STEP.fullmatch(path)):
        files = _FILES.fullmatch(path)
        return Git(files[1], "other", "GET") if files else None
    repo, last = step[1], step[2].lower()
    if last == "git-receive-pack":
        return Git(repo, "push", "POST", None)
    if last == "git-upload-pack":
        return Git(repo, "fetch", "POST")
    match unquote_plus((request.query or b"").decode("latin-1")):
        case "service=git-upload-pack":
            return Git(repo, "fetch", "GET")
        case "service=git-receive-pack":
            return Git(repo, "push", "GET")
    return Git(repo, "other", "GET")


def _lfs_step(repo: str, call: str, method: str) -> Git:
    """Large files belong to no ref, so whoever may push any ref may upload and lock them."""
    if call == "objects/batch":
        return Git(repo, "push", "POST", None)
    if method == "GET":
        return Git(repo, "fetch", "GET")
    return Git(repo, "push", "PUT" if method == "PUT" else "POST")


def _is_from(request: Request, client: bytes) -> bool:
    return any(agent.startswith(client) for agent in request.header(b"user-agent"))


class _Commands:
    """The pkt-lines up to the first flush. Each is read once, however slowly they come."""

    def __init__(self, encoding: bytes) -> None:
        if encoding not in (b"", b"identity", *_GZIP):
            raise ValueError("git does not use this encoding")
        self._gzip = zlib.decompressobj(zlib.MAX_WBITS | 16) if encoding in _GZIP else None
        self._room = MAX_COMMANDS
        self._unread = bytearray()
        self.updates: list[RefUpdate] = []
        self.capabilities: set[bytes] = set()

    def feed(self, data: bytes) -> bool:
        """Whether the flush has come. Raises `ValueError` at what is not a command."""
        data = self._gzip.decompress(data, self._room) if self._gzip else data[: self._room]
        self._room -= len(data)
        self._unread += data
        while len(self._unread) >= 4:
            if not _LENGTH.match(self._unread):
                raise ValueError("not a pkt-line")
            if (size := int(self._unread[:4], 16)) == 0:
                return True
            if len(self._unread) < size:
                break
            self._read(bytes(self._unread[4:size]))
            del self._unread[:size]
        if not self._room:
            raise ValueError("too many commands")
        return False

    def _read(self, line: bytes) -> None:
        command, _, capabilities = line.removesuffix(b"\n").partition(b"\0")
        if not _SHALLOW.fullmatch(command):
            self.updates.append(_update(command))
            self.capabilities.update(capabilities.split())


def _update(line: bytes) -> RefUpdate:
    """A signed push fails here, since its commands stand inside a certificate."""
    command = _COMMAND.fullmatch(line)
    if not command or re.search(rb"\.\.|//|/\.|/$", command[3]):  # git-check-ref-format(1)
        raise ValueError("not a command")
    ref = command[3].decode()
    if not command[2].strip(b"0"):
        return RefUpdate(ref, "delete")
    return RefUpdate(ref, "update" if command[1].strip(b"0") else "create")
