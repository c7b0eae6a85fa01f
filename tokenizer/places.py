"""Placeholders in a form field, a JSON field or a path, for the secrets that declare one.

Only a whole value is swapped, and every other byte of the request stays as it was.
"""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_from_bytes

from policies.errors import Code, Refusal
from policies.paths import readings
from tokenizer.config import TOKEN_MARK, SecretConfig
from tokenizer.credentials import unescape
from tokenizer.draft import Draft
from tokenizer.secret import Secret

type Ours = Mapping[bytes, Secret | None]
"""One secret's placeholders, each with the minted token that it stands for, if it does."""

type _Spot = tuple[int, int, bytes]  # a start, an end, and the value that stands between

FORM = b"application/x-www-form-urlencoded"

_PLAIN_TYPE = re.compile(rb'(?i)[^;,]+(;[ \t]*charset=("?)(utf-8|us-ascii|iso-8859-1)\2)?')
_FORM_NAME = re.compile(rb"[\w.~*%+$:@\[\]-]*")


@dataclass(frozen=True, slots=True, repr=False)
class Places:
    """Where one secret's placeholders stand in one request."""

    config: SecretConfig
    ours: Ours
    media_type: bytes

    def find(self, path: bytes, body: bytes) -> tuple[list[bytes], bool]:
        """The placeholders in declared places, and whether any such place holds something else."""
        values = [value for _, _, value in self._in_path(path) + self._in_body(body)]
        ours = [value for value in values if value in self.ours]
        if self.config.path_prefix:  # a server may decode or tidy the path before it looks
            for reading in readings(path.decode(errors="surrogateescape")):
                spots = self._in_path(reading.encode(errors="surrogateescape"))
                values += [value for _, _, value in spots]
        return ours, any(value and value not in self.ours for value in values)

    async def apply(self, secret: Secret, draft: Draft) -> None:
        def filled(text: bytes, spots: list[_Spot], safe: str | None) -> bytes:
            pieces: list[bytes] = []
            done = 0
            for start, end, value in sorted(spots):
                if value in self.ours:
                    real = (self.ours[value] or secret).reveal()
                    escaped = quote_from_bytes(real, safe) if safe is not None else _quoted(real)
                    if escaped.encode() not in (real, *draft.hidden):
                        draft.hidden.append(escaped.encode())
                    pieces += text[done:start], escaped.encode()
                    done = end
            return b"".join(pieces) + text[done:]

        draft.path = filled(draft.path, self._in_path(draft.path), safe=":")
        if self.media_type and (spots := self._in_body(body := await draft.body())):
            swapped = filled(body, spots, "" if self.media_type == FORM else None)
            if swapped != body:
                self._refuse_a_second_reading(draft.header(b"content-type") or b"", body)
            draft.set_body(swapped)

    def _refuse_a_second_reading(self, content_type: bytes, body: bytes) -> None:
        """A server that read it otherwise would find the secret in a field that it may publish.

        Many take JSON whatever it is called, and `{"comment": "&token=...&"}` is also a form.
        """
        names = (pair.partition(b"=")[0] for pair in body.split(b"&"))
        odd_form = self.media_type == FORM and not all(map(_FORM_NAME.fullmatch, names))
        if odd_form or not _PLAIN_TYPE.fullmatch(content_type):
            raise Refusal(
                Code.UNSAFE_FOR_SECRET,
                "this body could be read in two ways, so no secret is put in it",
                "send one Content-Type, with no parameter but charset=utf-8, and escape each name",
            )

    def _in_path(self, path: bytes) -> list[_Spot]:
        before, mark, _ = self.config.path_prefix.encode().partition(TOKEN_MARK.encode())
        if not mark or not path.startswith(before):
            return []
        value = path[len(before) :].partition(b"/")[0]
        return [(len(before), len(before) + len(value), value)]

    def _in_body(self, body: bytes) -> list[_Spot]:
        if not self.media_type:
            return []
        return self._in_form(body) if self.media_type == FORM else self._in_json(body)

    def _in_form(self, body: bytes) -> list[_Spot]:
        spots, at = [], 0
        for pair in body.split(b"&"):
            name, _, value = pair.partition(b"=")
            if unescape(name).decode("latin-1") in self.config.form_fields:
                spots.append((at + len(name) + 1, at + len(pair), unescape(value)))
            at += len(pair) + 1
        return spots

    def _in_json(self, body: bytes) -> list[_Spot]:
        """Each placeholder gives way to a random tag, so the parser can say which are in place."""
        spots: dict[str, _Spot] = {}
        stem = secrets.token_hex(16)

        def tag(match: re.Match[bytes]) -> bytes:
            spots[name := f"{stem}{match.start()}"] = (*match.span(1), match[1])
            return b'"%b"' % name.encode()

        any_of_ours = b"|".join(map(re.escape, self.ours)) or b"(?!)"
        tagged = re.sub(b'"(%b)"' % any_of_ours, tag, body)
        try:
            document = json.loads(tagged.decode(), object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            return []
        fields = dict.fromkeys(self.config.json_fields)
        values = [value for field in fields for value in _at(document, field.split("."))]
        other = (0, 0, b"another credential")
        return [spots.get(v, other) if isinstance(v, str) else other for v in values if v]


def _at(document: Any, keys: list[str]) -> list[Any]:
    """Every value there, since a key may be repeated."""
    found = [document]
    for key in keys:
        found = [v for each in found if type(each) is tuple for k, v in each if k == key]
    return found


def _quoted(value: bytes) -> str:
    return json.dumps(value.decode())[1:-1]
