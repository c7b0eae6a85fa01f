import json

import pytest

from policies.errors import Refusal
from sidecar.gate.tool_lists import MAX_MESSAGE, ToolListFilter


class Unscrubbed:
    matched = False

    def feed(self, chunk, last=False):
        return chunk


def listing(*names):
    result = {"tools": [{"name": name} for name in names], "nextCursor": "2"}
    return json.dumps({"id": 1, "result": result}, separators=(",", ":")).encode()


def shortener(events):
    return ToolListFilter(Unscrubbed(), lambda name: name.startswith("read"), events)


@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\r\n", b"\r\r", b"\r\n\n", b"\n\r\n"])
@pytest.mark.parametrize("step", [1, 1000])
def test_an_event_is_shortened_as_soon_as_it_ends(end, step):
    stream = b"id: 7\ndata: " + listing("read", "write", "read all") + end
    tools = shortener(events=True)
    out = b"".join(tools.feed(stream[at : at + step]) for at in range(0, len(stream), step))
    assert out == b"id: 7\ndata: " + listing("read") + b"\n\n"


@pytest.mark.parametrize("events", [False, True])
@pytest.mark.parametrize("message", [listing("read"), b"{not json", b'{"result": {"tools": 7}}'])
def test_anything_else_keeps_its_bytes(events, message):
    sent = b": hello\r\n\r\ndata: " + message + b"\r\n\r\n" if events else message
    assert shortener(events).feed(sent, last=True) == sent


def test_a_message_has_a_limit():
    with pytest.raises(Refusal, match="an MCP message is over"):
        shortener(events=False).feed(b" " * (MAX_MESSAGE + 1))
