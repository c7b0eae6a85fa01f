"""Requests from clients of Fly.io's tokenizer, which write http:// and mean TLS."""

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from policies.paths import readings
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import Request
from tokenizer.store import SecretStore


async def unseal(store: SecretStore, request: Request, head: RequestHead) -> None:
    """Open its tokens, and make `request` what it will be when sent, so that this is judged."""
    if "tokenizer" not in store.surroundings.sections:
        raise Refusal(
            Code.SEALED_TOKEN_REFUSED,
            "this sidecar has no key with which to open Proxy-Tokenizer",
            "the operator can set tokenizer.open_key",
        )
    from tokenizer.fly.carried import open_tokens

    if request.protocol == "http":
        port = 443 if request.endpoint.port == 80 else request.endpoint.port
        request.protocol, request.endpoint = "https", Endpoint(request.endpoint.host, port)
    host = request.endpoint.authority(443)
    request.headers = [each for each in request.headers if each[0].lower() != b"proxy-tokenizer"]
    request.headers[0] = (b"Host", host.encode())
    request.carried = tokens = tuple(await open_tokens(store, head.headers, host))
    for path in filter(None, (token.path for token in tokens)):
        overrides = request.readings[len(readings(request.path)) :]
        request.path, request.readings = path, (*readings(path), *overrides)
