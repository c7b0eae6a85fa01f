"""Phase 7: the request as it will be sent, with its secrets swapped in and its signatures made."""

from collections.abc import Mapping

from policies.errors import Code, Refusal
from sidecar.gate.bodies import Prefix
from sidecar.gate.judging import Allowed
from sidecar.gate.messages import Headers, Outgoing, header_block, well_formed
from tokenizer.draft import Draft
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret
from tokenizer.swap import swap


def swapped(allowed: Allowed, secrets: Mapping[str, Secret], scrubber: Scrubber) -> Outgoing:
    request = allowed.request
    headers, query = request.headers, request.query or b""
    if request.intent and allowed.lists_tools:  # so that the list can be shortened
        headers = [each for each in headers if each[0] != b"Accept-Encoding"]
    if secrets:
        headers, query = swap(allowed.found, secrets, headers, query, scrubber)
    target = request.path.encode(errors="surrogateescape")
    if request.query is not None:
        target += b"?" + query
    return _outgoing(request.methods[0].encode(), target, headers, request.length)


async def drafted(
    allowed: Allowed, secrets: Mapping[str, Secret], plain: Outgoing, prefix: Prefix
) -> tuple[Outgoing, Draft]:
    """`plain`, once each credential that does more than replace a placeholder has had its turn."""
    request = allowed.request
    path, mark, query = plain.target.partition(b"?")
    draft = Draft(
        *(request.methods[0], request.endpoint, path, query if mark else None),
        *(list(plain.headers), plain.length, prefix),
    )
    for carried in request.carried:
        await carried.apply(draft)
    # An agent can seal any text it likes.
    if draft.body_edits and (request.intent or request.git or allowed.approval):
        raise Refusal(Code.SEALED_TOKEN_REFUSED, "a sealed token may not change a judged body")
    for name, kind in allowed.found.acting:
        await kind.apply(secrets[name], draft)
    target = draft.path if draft.query is None else draft.path + b"?" + draft.query
    hosts = [each for each in draft.headers if each[0].lower() == b"host"]
    if not well_formed([*draft.headers, (b"target", target)]) or b" " in target:
        raise Refusal(Code.SECRET_UNAVAILABLE, "a credential made a head that can't be sent")
    if hosts != plain.headers[:1] or draft.method != request.methods[0]:
        raise Refusal(Code.HOST_MISMATCH, "a credential changed the host or method that was judged")
    return _outgoing(plain.method, target, draft.headers, draft.length), draft


def _outgoing(method: bytes, target: bytes, headers: Headers, length: int | None) -> Outgoing:
    block = header_block(headers)
    size = len(method) + len(target) + len(block) + 16 if method else 0
    return Outgoing(method, target, headers, length, block, size)
