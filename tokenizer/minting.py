"""Tokens that a reply mints stay outside, and the sandbox gets new placeholders for them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from policies.errors import Code, Refusal
from tokenizer.draft import Draft
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret
from tokenizer.shapes import imitate

MAX_MINTED = 64  # for each agent; the oldest then stops working

_ESCAPED = re.compile(rb"[\w.~*%+=&,:/-]*\s*")


class Minted(NamedTuple):
    secret: Secret  # named after the one whose hosts, places and grant it shares
    renews: bool  # a refresh token, to which the reply mints more


class Mint:
    """One agent's minted tokens, by placeholder. `tokens` is replaced at each change."""

    def __init__(self, scrubber: Scrubber) -> None:
        self.tokens: dict[bytes, Minted] = {}
        self._scrubber = scrubber

    def keep(self, parent: Secret, field: str, value: str) -> str:
        token = Secret(parent.name, value.encode(), parent.source, slot=object())
        for placeholder, (known, _) in self.tokens.items():
            if (known.name, known.reveal()) == (token.name, token.reveal()):
                return placeholder.decode()
        self._scrubber.learn(token)
        placeholder = imitate(token).encode()
        self.tokens = {**self.tokens, placeholder: Minted(token, "refresh" in field.lower())}
        if len(self.tokens) > MAX_MINTED:
            self._scrubber.retire(self.tokens.pop(next(iter(self.tokens))).secret.slot)
        return placeholder.decode()

    def clear(self) -> None:
        for token, _ in self.tokens.values():
            self._scrubber.retire(token.slot)
        self.tokens = {}


@dataclass(frozen=True, slots=True)
class Minting:
    """Watches the reply to a request that carries a secret with `mints`."""

    mint: Mint
    fields: tuple[str, ...]

    async def apply(self, secret: Secret, draft: Draft) -> None:
        if draft.header(b"upgrade"):
            raise _unreadable()
        keep = partial(self.mint.keep, secret)
        draft.edit_reply(lambda _, body: self._replaced(body, keep))

    def _replaced(self, body: bytes, keep: Callable[[str, str], str]) -> bytes:
        """The body is taken for what it is, since the client chooses what it is called."""
        names = [field.rpartition(".")[2] for field in self.fields]
        objects: list[dict[str, Any]] = []

        def noted(each: dict[str, Any]) -> dict[str, Any]:
            objects.append(each)
            return each

        try:
            document = json.loads(body, object_hook=noted)
        except (ValueError, RecursionError):
            return self._in_form(body, keep, names)

        placeholders = set()
        for field, name in zip(self.fields, names, strict=True):
            parent = document
            for key in field.split(".")[:-1]:
                parent = parent.get(key) if isinstance(parent, dict) else None
            if isinstance(parent, dict) and isinstance(value := parent.get(name), str) and value:
                parent[name] = keep(name, value)
                placeholders.add(parent[name])
        # Some services wrap their reply in a list or an envelope if the client asks.
        values = (each.get(name) for each in objects for name in names)
        if any(value and isinstance(value, str) and value not in placeholders for value in values):
            raise Refusal(
                Code.UNSCANNABLE_REPLY,
                "the reply may hold a new token in a place that is not declared",
                "the operator can add it to the secret's mints, like user.access_token",
            )
        return json.dumps(document).encode() if placeholders else body

    def _in_form(self, body: bytes, keep: Callable[[str, str], str], names: list[str]) -> bytes:
        pairs = parse_qsl(body.decode("latin-1"), keep_blank_values=True)
        # A JSONP callback of the client's choosing can make any reply look like a form.
        others = [text for k, v in pairs if k not in self.fields for text in (k, v)]
        named = any(name in text.replace("\0", "") for text in others for name in names)
        declared = any(name in self.fields for name, _ in pairs)
        if named and not (declared and _ESCAPED.fullmatch(body)):
            raise _unreadable()
        if not declared:
            return body
        kept = [(k, keep(k, v) if v and k in self.fields else v) for k, v in pairs]
        return urlencode(kept, encoding="latin-1").encode()


def _unreadable() -> Refusal:
    return Refusal(
        Code.UNSCANNABLE_REPLY,
        "the reply may hold a new token, and is neither JSON nor a form",
        "ask for it with Accept: application/json",
    )
