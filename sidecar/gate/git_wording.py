"""Refusals that git prints. It shows nothing of a JSON body, and of a push only `HTTP 403`."""

from collections.abc import Collection, Sequence

import orjson

from policies.errors import Refusal
from policies.questions import RefUpdate
from sidecar.gate.messages import Wording, refusal_fields

_DATA, _PROGRESS = b"\1", b"\2"  # side bands
_BAND = 995  # what the smaller of git's two side-band formats can carry
_FLUSH = b"0000"


def as_text(refusal: Refusal) -> Wording:
    """git shows a plain-text answer to its first request, as `remote:` lines."""
    return Wording(refusal.code.status, b"text/plain; charset=utf-8", _text(refusal))


def as_lfs_error(refusal: Refusal) -> Wording:
    """git-lfs shows `message`, and only under its own media type."""
    fields = refusal_fields(refusal) | {"message": _text(refusal).decode().strip()}
    return Wording(refusal.code.status, b"application/vnd.git-lfs+json", orjson.dumps(fields))


def as_push_report(
    updates: Sequence[RefUpdate], capabilities: Collection[bytes], refusal: Refusal
) -> Wording:
    """Every ref rejected, as by a server's hook: gitprotocol-pack(5), "Report Status"."""
    lines = [f"ng {update.ref} exeat: {refusal.code}\n".encode() for update in updates]
    report = b"".join(map(_packet, [b"unpack ok\n", *lines])) + _FLUSH
    if b"side-band-64k" in capabilities or b"side-band" in capabilities:
        report = _band(_PROGRESS, _text(refusal)) + _band(_DATA, report) + _FLUSH
    return Wording(200, b"application/x-git-receive-pack-result", report)


def _text(refusal: Refusal) -> bytes:
    lines = [f"exeat: {refusal.reason} [{refusal.code}, {refusal.decision_id}]", refusal.hint]
    shown = ("".join(c if c.isprintable() else "?" for c in line) for line in lines if line)
    return "".join(f"{line}\n" for line in shown).encode()


def _band(band: bytes, data: bytes) -> bytes:
    return b"".join(_packet(band + data[at : at + _BAND]) for at in range(0, len(data), _BAND))


def _packet(data: bytes) -> bytes:
    return b"%04x%b" % (len(data) + 4, data)
