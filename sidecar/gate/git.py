"""Reads git's HTTP protocol far enough to know the repository, and the refs that a push changes.

See gitprotocol-http(5) and gitprotocol-pack(5).
"""

import re
import zlib
from collections.abc import Awaitable, Callable
from urllib.parse import unquote_plus

from policies.errors import Code, Refusal
from policies.questions import Git, RefUpdate
from sidecar.gate.parse import Request

MAX_COMMANDS = 1024 * 1024  # bytes before the pack: about ten thousand refs

type Prefix = Callable[[int], Awaitable[bytes]]
"""The start of the request's body: at least so many bytes, or all that there are."""

_HINT = re.compile(r"(?i)git|/info/refs|/objects/")
_STEP = re.compile(r"(?i)/(.+?)(?:\.git)?/+(info/+refs|git-upload-pack|git-receive-pack)/*")
_FILES = re.compile(r"(?i)/(.+?)(?:\.git/.*|/objects/(?:info|pack|[0-9a-f]{2})/.*)")
_SERVICES = {b"service=git-upload-pack": "fetch", b"service=git-receive-pack": "push"}
_OBJECT = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_COMMAND = re.compile(_OBJECT + b" " + _OBJECT + rb" (refs/[^\x00-\x20\x7f~^:?*[\\]+)")
_SHALLOW = re.compile(b"shallow " + _OBJECT)


def recognise(request: Request) -> Git | None:
    """What the request asks of git, if anything. A push's refs are not yet read."""
    paths = request.readings
    if len(paths) == 1 and not _HINT.search(paths[0]):
        return None
    found = {_step(path, request.query or b"") for path in paths}
    if len(found) > 1:
        raise Refusal(
            Code.AMBIGUOUS_PATH,
            "the path can be read as more than one git request",
            "use the repository's plain URL",
        )
    return found.pop()


async def read_push(git: Git, encoding: bytes, prefix: Prefix) -> Git:
    """Fill in the refs from the commands that open the body. Unreadable ones stay `None`."""
    wanted = 4
    while wanted <= 2 * MAX_COMMANDS:
        data = await prefix(wanted)
        try:
            updates = _commands(_decode(data, encoding))
        except (ValueError, zlib.error):
            break
        if updates is not None:
            return git._replace(updates=updates)
        if len(data) < wanted or len(data) > MAX_COMMANDS:
            break
        # A client sends its commands without waiting, but may well pause before the pack.
        wanted = len(data) + 1 + len(data) // 1024
    return git


def _step(path: str, query: bytes) -> Git | None:
    if not (step := _STEP.fullmatch(path)):
        files = _FILES.fullmatch(path)
        return Git(files[1], "other", "GET") if files else None
    repo, last = step[1], step[2].lower()
    if last == "git-receive-pack":
        return Git(repo, "push", "POST", None)
    if last == "git-upload-pack":
        return Git(repo, "fetch", "POST")
    match _SERVICES.get(unquote_plus(query.decode("latin-1")).encode()):
        case "fetch":
            return Git(repo, "fetch", "GET")
        case "push":
            return Git(repo, "push", "GET")
    return Git(repo, "other", "GET")


def _decode(data: bytes, encoding: bytes) -> bytes:
    if encoding.lower() in (b"gzip", b"x-gzip"):
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, MAX_COMMANDS)
    if encoding.lower() not in (b"", b"identity"):
        raise ValueError("git does not use this encoding")
    return data


def _commands(data: bytes) -> tuple[RefUpdate, ...] | None:
    """The pkt-lines up to the first flush, or None if `data` ends before that."""
    updates: list[RefUpdate] = []
    at = 0
    while len(data) >= at + 4:
        if not re.fullmatch(rb"[0-9a-fA-F]{4}", data[at : at + 4]):
            raise ValueError("not a pkt-line")
        size = int(data[at : at + 4], 16)
        if size == 0:
            return tuple(updates)
        if size <= 4:
            raise ValueError("not a command")
        if len(data) < at + size:
            break
        line = data[at + 4 : at + size].removesuffix(b"\n").partition(b"\0")[0]
        if not _SHALLOW.fullmatch(line):
            updates.append(_update(line))
        at += size
    return None


def _update(line: bytes) -> RefUpdate:
    """A signed push fails here, since its commands stand inside a certificate."""
    command = _COMMAND.fullmatch(line)
    if not command or re.search(rb"\.\.|//|/\.|/$", command[3]):  # git-check-ref-format(1)
        raise ValueError("not a command")
    ref = command[3].decode()
    if not command[2].strip(b"0"):
        return RefUpdate(ref, "delete")
    return RefUpdate(ref, "update" if command[1].strip(b"0") else "create")
