"""Takes the tools that an agent may not call out of an MCP server's lists.

This spares the agent a refusal, and is no guard: each call is judged whatever was listed.
"""

import re
from collections.abc import Callable
from typing import Any

import orjson

from policies.errors import Code, Refusal
from sidecar.gate.bodies import is_name
from tokenizer.scrub import BodyScrubber

MAX_MESSAGE = 16 * 1024 * 1024

_EVENT_END = re.compile(rb"(?>\r\n|\r|\n){2}")  # a stream may mix its line ends


class ToolListFilter:
    """Holds back one message at a time: a JSON body whole, or one server-sent event."""

    def __init__(self, then: BodyScrubber, may_call: Callable[[str], bool], events: bool) -> None:
        self.matched = False
        self._then = then  # last, since writing JSON afresh could turn an escaped secret plain
        self._may_call = may_call
        self._events = events
        self._held = bytearray()

    def feed(self, chunk: bytes, last: bool = False) -> bytes:
        searched = max(len(self._held) - 3, 0)
        self._held += chunk
        out = []
        while self._events and (end := _EVENT_END.search(self._held, searched)):
            out.append(self._event(bytes(self._held[: end.end()])))
            del self._held[: end.end()]
            searched = 0
        if len(self._held) > MAX_MESSAGE:
            raise Refusal(Code.UNSCANNABLE_REPLY, f"an MCP message is over {MAX_MESSAGE} bytes")
        if last:
            rest = bytes(self._held)
            out.append(rest if self._events else self._shortened(rest) or rest)
        clean = self._then.feed(b"".join(out), last)
        self.matched = self._then.matched
        return clean

    def _event(self, event: bytes) -> bytes:
        lines = event.splitlines()
        data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:"))
        if shortened := self._shortened(data):
            others = [line for line in lines if line and not line.startswith(b"data:")]
            return b"\n".join([*others, b"data: " + shortened, b"", b""])
        return event

    def _shortened(self, text: bytes) -> bytes | None:
        """The message with fewer tools, or None if there is nothing to take out."""
        try:
            document = orjson.loads(text)
            messages = document if isinstance(document, list) else [document]
            changed = [message for message in messages if self._shorten(message)]
            return orjson.dumps(document) if changed else None
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):  # the second: nested too deep
            return None

    def _shorten(self, message: Any) -> bool:
        match message:
            case {"result": {"tools": [*tools]} as result}:
                result["tools"] = [tool for tool in tools if self._is_offered(tool)]
                return len(result["tools"]) < len(tools)
        return False

    def _is_offered(self, tool: Any) -> bool:
        name = tool.get("name") if isinstance(tool, dict) else None
        return is_name(name) and self._may_call(name)
