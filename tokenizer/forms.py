"""The ways in which a server may write a secret back without meaning to hide it."""

import html
import json
import re
from base64 import b64encode
from urllib.parse import quote, quote_plus

MIN_BARE_TOKEN = 16


def forms_of(value: bytes) -> set[bytes]:
    """The value and its base64, each raw and escaped for a URL, JSON and HTML."""
    texts = {value, *_base64_forms(value)}
    token = value.rpartition(b" ")[2]  # a value may be stored with its scheme: `Bearer ...`
    if len(token) >= MIN_BARE_TOKEN:
        texts.add(token)
    return {form.encode() for text in texts for form in _escaped_forms(text.decode())}


def _base64_forms(value: bytes) -> set[bytes]:
    """Whatever surrounds a value, its base64 holds one of three runs, by its offset modulo 3.

    The characters at a run's ends mix in its neighbours' bits. They are known, and so are covered
    too, where the value stands alone or is half of a Basic login.
    """
    forms = {_run(value, 0, at_end=True), _run(value + b":", 0, at_end=False)}
    for offset in range(3):
        forms |= {_run(value, offset, at_end=False), _run(b":" + value, offset, at_end=True)}
    return forms | {form.replace(b"+", b"-").replace(b"/", b"_") for form in forms}


def _run(data: bytes, offset: int, *, at_end: bool) -> bytes:
    encoded = b64encode(bytes(offset) + data).rstrip(b"=")
    return encoded[(offset * 8 + 5) // 6 : None if at_end else (offset + len(data)) * 8 // 6]


def _escaped_forms(text: str) -> set[str]:
    """Libraries differ in which characters they escape, and in the case of hexadecimal digits."""
    if re.fullmatch(r"[A-Za-z0-9._-]*", text):
        return {text}
    urls = {quote(text, safe) for safe in ("", "/", "!*'()")} | {quote_plus(text)}
    urls.add(quote_plus(text, "*").replace("~", "%7E"))  # HTML forms, Java
    urls |= {re.sub(r"%..", lambda escape: escape[0].lower(), url) for url in urls}

    in_ascii, in_utf8 = json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
    strings = {
        in_ascii,
        in_utf8,
        in_ascii.replace("/", r"\/"),  # PHP
        _unicode_escaped(in_utf8, "<>&", "04x"),  # Go
        _unicode_escaped(in_utf8, "<>&='", "04x"),  # Gson
        _unicode_escaped(in_ascii, "<>&+'`", "04X"),  # .NET
    }
    return {text, html.escape(text), *urls, *strings}


def _unicode_escaped(text: str, characters: str, digits: str) -> str:
    return text.translate({code: f"\\u{code:{digits}}" for code in map(ord, characters)})
