"""Reads JSON-RPC over HTTP, and so MCP: each message's method and, for `tools/call`, its tool."""

from functools import partial
from typing import Any

import orjson

from policies.errors import Refusal
from policies.questions import MCP_CLOSE, MCP_LISTEN, MCP_RESPONSE, TOOL_CALL, Call
from sidecar.gate import bodies
from sidecar.gate.bodies import Unreadable
from sidecar.gate.messages import Wording, refusal_fields
from sidecar.gate.parse import Request

REFUSED = -32003  # in the range that JSON-RPC 2.0 leaves to servers

_KEYS = ("jsonrpc", "id", "method", "params", "result", "error")
_BODILESS = {"GET": MCP_LISTEN, "DELETE": MCP_CLOSE}


def read_calls(request: Request, body: str) -> list[Call]:
    """Also has any refusal of `request` worded as JSON-RPC."""
    if any(key.casefold() in ("method", "params") for key, _ in bodies.parameters(request)):
        raise Unreadable("it has a call in its URL")
    if not body and request.methods[0] in _BODILESS:
        return [Call("rpc", _BODILESS[request.methods[0]], "")]
    document = bodies.read_json(request, body)
    messages = [bodies.members(message, _KEYS) for message in bodies.batch(document)]
    ids = [each["id"] for each in messages if "method" in each and _is_id(each.get("id"))]
    if ids:
        request.wording = partial(_as_errors, ids, type(document) is list)
    calls = [_call(message) for message in messages]
    _check_headers(request, calls)
    return calls


def _call(message: dict[str, Any]) -> Call:
    if "method" not in message and ("result" in message or "error" in message):
        return Call("rpc", MCP_RESPONSE, "")
    method = bodies.name(message.get("method"), "a method")
    if method.casefold() != TOOL_CALL:
        return Call("rpc", method, "")
    tool = bodies.members(message.get("params"), ("name",)).get("name")
    return Call("rpc", method, bodies.name(tool, "a tool's name"))


def _check_headers(request: Request, calls: list[Call]) -> None:
    """MCP repeats the method and the tool in headers, by which a gateway may route."""
    for call in calls:
        repeated = {b"mcp-method": call.action, b"mcp-name": call.name}
        for header, meant in repeated.items():
            if meant and any(value != meant.encode() for value in request.header(header)):
                raise Unreadable(f"its {header.decode()} header disagrees with its body")


def _is_id(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= bodies.MAX_NAME and value.isprintable()
    return type(value) is int and abs(value) < 2**63


def _as_errors(ids: list[Any], is_batch: bool, refusal: Refusal) -> Wording:
    """With status 200, since many clients take any other for the end of their session."""
    error = {"code": REFUSED, "message": f"exeat: {refusal}", "data": refusal_fields(refusal)}
    replies = [{"jsonrpc": "2.0", "id": id_, "error": error} for id_ in ids]
    return Wording(200, b"application/json", orjson.dumps(replies if is_batch else replies[0]))
