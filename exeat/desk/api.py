"""`http://exeat.internal/`. The gate has said who is asking, and records what is refused."""

import shlex
from http import HTTPStatus

import orjson

from exeat.desk import orders
from exeat.desk.family import Family, Member
from exeat.desk.orders import Order, malformed
from exeat.desk.portrait import ATTRIBUTED, portrait, summary
from exeat.desk.variables import overlay
from policies.errors import Code, Refusal
from sidecar.caller import Caller
from sidecar.gate.bodies import Prefix
from sidecar.gate.messages import ReplyHead
from sidecar.gate.parse import Request
from sidecar.gate.phases import Answer

_ROUTES = "GET /, POST /delegates and DELETE /delegates/NAME"


async def answer(family: Family, caller: Caller, request: Request, prefix: Prefix) -> Answer:
    member = family.member(caller)
    if request.header(b"origin"):
        raise Refusal(Code.DELEGATION_REFUSED, "a web page may not act for the agent that shows it")
    match request.methods[0], request.path.strip("/").split("/"):
        case "GET" | "HEAD", [""]:
            return _json(200, await portrait(member, family))
        case "GET" | "HEAD", ["delegates"]:
            return _json(200, {"delegates": [summary(child) for child in member.children]})
        case "POST", [""] | ["delegates"]:
            return await _delegate(family, member, request, prefix)
        case "DELETE", ["delegates", name]:
            return await _end(family, member, name)
    raise malformed("exeat.internal has no such method or path", f"it has {_ROUTES}")


async def _delegate(family: Family, parent: Member, request: Request, prefix: Prefix) -> Answer:
    if request.query not in (None, b"", b"format=json", b"format=sh"):
        raise malformed("the only parameter is format, which is json or sh")
    order = Order.read(await _body(request, prefix))
    if not order.keys:
        raise malformed("a sub-agent needs a grant", 'add "allow", with rules or "inherit"')
    async with family.delegating(parent, order, confined=False) as child:
        variables = overlay(child, parent, family.config)
    if request.query != b"format=sh":
        return _json(201, summary(child) | {"note": ATTRIBUTED, "environment": variables})
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    return _reply(201, b"text/plain; charset=utf-8", f"# {ATTRIBUTED}\n{''.join(lines)}".encode())


async def _end(family: Family, parent: Member, name: str) -> Answer:
    named = [child for child in parent.children if child.caller.chain.name == name]
    if not named:
        raise malformed(f"you have no sub-agent {name[:80]!r}", "GET /delegates lists them")
    ended = [each.caller.chain.path for child in named for each in (child, *child.descendants())]
    for child in named:
        family.end(child)
    await family.record(parent, "DELETE", name, 200, {"ended": ended})
    return _json(200, {"ended": ended})


async def _body(request: Request, prefix: Prefix) -> object:
    """Whatever its Content-Type, since `curl -d` calls everything a form."""
    limit = orders.MAX_BYTES
    if (request.length or 0) > limit or len(body := await prefix(limit + 1)) > limit:
        raise orders.too_large()
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise malformed(f"the body is not JSON: {error}") from None


def _json(status: int, document: object) -> Answer:
    style = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    return _reply(status, b"application/json", orjson.dumps(document, option=style))


def _reply(status: int, kind: bytes, body: bytes) -> Answer:
    headers = [(b"Content-Type", kind), (b"Content-Length", b"%d" % len(body))]
    headers.append((b"Cache-Control", b"no-store"))
    return ReplyHead(status, HTTPStatus(status).phrase.encode(), headers), body
