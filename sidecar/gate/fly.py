"""Requests from clients of Fly.io's tokenizer, which write http:// and mean TLS."""

from broker.chains import Chain
from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from policies.paths import readings
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import Request
from tokenizer.store import SecretStore


async def unseal(store: SecretStore, chain: Chain, request: Request, head: RequestHead) -> None:
    """Open its tokens, and make `request` what it will be when sent, so that this is judged."""
    if "tokenizer" not in store.surroundings.sections:
        raise Refusal(
            Code.SEALED_TOKEN_REFUSED,
            "this sidecar has no key with which to open Proxy-Tokenizer",
            "the operator can set tokenizer.open_key, unless this sidecar joins a broker",
        )
    from tokenizer.fly.carried import open_tokens

    if request.protocol == "http":
        port = 443 if request.endpoint.port == 80 else request.endpoint.port
        request.protocol, request.endpoint = "https", Endpoint(request.endpoint.host, port)
    host = request.endpoint.authority(443)
    request.headers = [each for each in request.headers if each[0].lower() != b"proxy-tokenizer"]
    request.headers[0] = (b"Host", host.encode())
    request.carried = tokens = tuple(await open_tokens(store, head.headers, host))
    if not all(token.limits_hosts for token in tokens) and _only_by_star(chain, request.endpoint):
        raise Refusal(
            Code.SEALED_TOKEN_REFUSED,
            f"neither the sealed token nor a rule names {host}, and * never carries a secret",
            "seal it with allowed_hosts",
        )
    for path in filter(None, (token.path for token in tokens)):
        overrides = request.readings[len(readings(request.path)) :]
        request.path, request.readings = path, (*readings(path), *overrides)


def _only_by_star(chain: Chain, endpoint: Endpoint) -> bool:
    """Under `*`, an agent could send the value to a server of its own."""
    return any(
        {rule.pattern.host for rule in link.grant.allow if rule.applies_to(endpoint)} == {"*"}
        for link in chain.links
    )
