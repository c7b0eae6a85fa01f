"""No echo gets through, however a reply is cut or compressed, and nothing else changes."""

import gzip
import zlib
from base64 import b64encode

from policies.errors import Code, Refusal
from tokenizer.forms import forms_of
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret

VALUE = b"abab/Zq8w+N3xK5vB7=abab"  # it can overlap itself, and has escaped forms
FORMS = forms_of(VALUE)
SCRUBBER = Scrubber()
SCRUBBER.learn(Secret("token", VALUE))

# The first byte is the size of the pieces. In a plain reply, \xff stands for the secret.
SEEDS = [
    b'\0{"token": "\xff"}\n',
    b"\2\xff" + VALUE[4:] + b" " + VALUE[:-1],
    b"\6Basic " + b64encode(b"me:" + VALUE),
    b"\0nothing to see\n",
    b"\4" + gzip.compress(b"clean", mtime=0) + gzip.compress(VALUE, mtime=0),
    b"\1" + zlib.compress(b"clean " * 50),
]


def check(data):
    size, wire = 1 + sum(data[:1]), data[1:]
    plain = wire.replace(b"\xff", VALUE)
    echoes = any(form in plain for form in FORMS)

    output, refusal = _relay(b"", plain, size)
    assert refusal is None
    assert output == SCRUBBER.scrub(plain)
    assert all(new in (old, ord("*")) for old, new in zip(plain, output, strict=True))
    assert not any(form in output for form in FORMS)
    assert (output != plain) is echoes

    packed = gzip.compress(plain, mtime=0)
    output, refusal = _relay(b"gzip", packed, size)
    if echoes:
        assert refusal.code is Code.SECRET_ECHOED
        first = min(plain.find(form) for form in FORMS if form in plain)
        assert len(_inflated(output)) <= first, "part of the secret left"
    else:
        assert (output, refusal) == (packed, None)

    for encoding in (b"gzip", b"deflate", b"br", b"zstd"):  # damaged, more often than not
        output, refusal = _relay(encoding, wire, size)
        assert wire.startswith(output) if refusal else output == wire
        assert VALUE not in output


def _relay(encoding, wire, size):
    body, output = SCRUBBER.body(encoding), b""
    try:
        for start in range(0, len(wire), size):
            output += body.feed(wire[start : start + size])
        return output + body.feed(b"", last=True), None
    except Refusal as refusal:
        return output, refusal


def _inflated(start):
    return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start)
