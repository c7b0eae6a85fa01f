"""Phase 7: the request as it will be sent, with its secrets swapped in and its signatures made."""

from collections.abc import Mapping
from importlib import import_module

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from sidecar.gate.bodies import Prefix
from sidecar.gate.judging import Allowed
from sidecar.gate.messages import Headers, Outgoing, RequestHead, header_block, well_formed
from sidecar.gate.parse import Request
from tokenizer.draft import Draft
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret
from tokenizer.store import SecretStore
from tokenizer.swap import swap


async def unseal(store: SecretStore, request: Request, head: RequestHead) -> None:
    """A client of Fly.io's tokenizer writes http:// and means TLS, so that is what is judged."""
    open_tokens = import_module("tokenizer.fly").open_tokens
    host = request.headers[0][1].decode()
    request.carried = tuple(await open_tokens(store, head.headers, host))
    if request.protocol == "http":
        port = 443 if request.endpoint.port == 80 else request.endpoint.port
        request.protocol, request.endpoint = "https", Endpoint(request.endpoint.host, port)
    request.headers = [each for each in request.headers if each[0].lower() != b"proxy-tokenizer"]
    request.headers[0] = (b"Host", request.endpoint.authority(443).encode())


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
