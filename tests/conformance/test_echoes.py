"""A secret that an upstream sends back never arrives, and all else arrives as it was."""

import base64
import gzip
import json
import os
import threading
import zlib
from urllib.parse import quote

import brotli
import pytest
import zstandard

from tests.conformance.harness.doors import each_engine
from tests.conformance.harness.gate import basic
from tests.conformance.harness.world import KEY, TOKEN
from tests.support.upstream import chunked_head, chunked_reply, hang_up, reply
from tests.support.wire import PATIENCE, chunk

SECRET, STARS = TOKEN.encode(), b"*" * len(TOKEN)

# For each Content-Encoding, how to compress, and how to decode as much as has come.
ENCODINGS = {
    "gzip": (gzip.compress, lambda data: zlib.decompressobj(31).decompress(data)),
    "deflate": (zlib.compress, lambda data: zlib.decompressobj().decompress(data)),
    "br": (lambda data: brotli.compress(data, quality=2), lambda data: _unbrotli(data)),
    "zstd": (
        zstandard.compress,
        lambda d: zstandard.ZstdDecompressor().decompressobj().decompress(d),
    ),
}


def _unbrotli(data):
    decoder, parts = brotli.Decompressor(), []
    while part := decoder.process(b"" if parts else data):
        parts.append(part)
    return b"".join(parts)


def test_an_echo_in_a_body_is_replaced_at_equal_length(gate, world, api):
    api.answer = lambda request, _: reply(f"bad credentials: {request['Authorization']}!", 401)

    answer = gate.get(world.api, "/", gate.bearer)

    assert (answer.status, answer.complete) == (401, True)
    assert answer.body == b"bad credentials: Bearer " + STARS + b"!"
    assert gate.row(status=401).scrubbed


def test_an_echo_in_a_head_never_arrives(gate, world, api):
    headers = {"X-Echo": f"a {TOKEN} b", "Location": f"/login?t={TOKEN}", f"X-{TOKEN}": "named"}
    api.answer = reply("ok", 200, headers).replace(b"200 OK", b"200 " + SECRET)
    client = gate.open(world.api)

    answer = client.get("/", gate.bearer)

    assert (answer["X-Echo"], answer.body) == (f"a {STARS.decode()} b", b"ok")
    assert SECRET.lower() not in answer.head.lower()


def test_an_echo_in_an_interim_reply_never_arrives(gate, world, api):
    api.answer = b"HTTP/1.1 103 Early Hints\r\nLink: </%b>\r\n\r\n%b" % (SECRET, reply("ok"))

    answer = gate.get(world.api, "/", gate.bearer)

    assert TOKEN not in str([answer, *answer.interim])


def test_an_echo_in_a_trailer_never_arrives(gate, world, api):
    api.answer = chunked_reply([b"ok\n"], trailers={"X-Echo": TOKEN})

    assert TOKEN not in str(gate.get(world.api, "/", gate.bearer))


def test_an_echo_in_a_chunk_extension_never_arrives(gate, world, api):
    api.answer = chunked_head() + b"2;echo=%b\r\nok\r\n0\r\n\r\n" % SECRET
    client = gate.open(world.api)

    assert client.get("/", gate.bearer).body == b"ok"
    assert SECRET not in client.wire.received


def test_an_echo_as_it_was_injected_never_arrives(gate, world, api):
    api.answer = lambda request, _: reply(request.head)
    headers = {"Authorization": basic("me", gate.env["TOKEN"]), "X-Api-Key": gate.env["KEY"]}

    answer = gate.get(world.api, f"/?api_key={gate.env['KEY']}", headers)

    assert len(answer.body) == len(api.requests[0].head)
    for form in (basic("me", TOKEN)[12:-4], KEY, quote(KEY, safe="")):
        assert form.encode() in api.requests[0].head
        assert form.encode() not in answer.body


def test_an_echo_escaped_for_json_or_base64_never_arrives(gate, world, api):
    forms = [json.dumps(KEY).replace("/", "\\/").encode(), base64.b64encode(b"x" + SECRET)]
    api.answer = reply(b"\n".join(forms))

    answer = gate.get(world.api, "/", gate.bearer)

    assert answer.complete and not any(form[4:-4] in answer.body for form in forms)


def test_a_secret_stored_earlier_is_scrubbed_from_any_hosts_reply(gate, world):
    world.plain.upstream.answer = world.api.upstream.answer = reply(SECRET)

    assert gate.get(world.other).body == gate.get(world.plain).body == STARS


@pytest.mark.parametrize("framing", ["chunked", "length", "close"])
def test_an_echo_split_between_packets_never_arrives(gate, world, api, framing):
    first, second = b"first line\n" + SECRET[:17], SECRET[17:] + b" and the rest"
    first_arrived = threading.Event()

    def in_two_parts(_, wire):
        if framing == "chunked":
            parts = chunked_head() + chunk(first), chunk(second) + chunk(b"")
        else:
            opening = reply(first + second) if framing == "length" else b"HTTP/1.1 200 OK\r\n\r\n"
            parts = opening.removesuffix(first + second) + first, second
        wire.send(parts[0])
        assert first_arrived.wait(PATIENCE)
        wire.send(parts[1])
        hang_up(wire)

    api.answer = in_two_parts
    client = gate.open(world.api)
    client.start("GET", "/", gate.bearer)
    client.read_until(answer := client.read_head(), b"first line\n")
    first_arrived.set()

    assert client.read_body(answer).body == b"first line\n" + STARS + b" and the rest"
    assert answer.complete


def test_an_echo_a_byte_to_a_chunk_never_arrives(gate, world, api):
    def byte_by_byte(_, wire):
        wire.send(chunked_head())
        for byte in b"<" + SECRET + b">":
            wire.send(chunk(bytes([byte])))
        return chunk(b"")

    api.answer = byte_by_byte

    assert gate.get(world.api, "/", gate.bearer).body == b"<" + STARS + b">"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_compressed_echo_never_arrives(gate, world, api, encoding):
    compress, decode = ENCODINGS[encoding]
    for number, before in enumerate((b"", base64.encodebytes(os.urandom(150_000)))):
        api.answer = reply(compress(before + SECRET + b"\n"), 200, {"Content-Encoding": encoding})

        answer = gate.get(world.api, f"/{number}", gate.bearer)

        assert gate.row(path=f"/{number}").code == "secret_echoed"
        if answer.status != 502:
            assert not answer.complete
            assert before.startswith(decode(answer.body))


def test_an_echo_under_two_encodings_never_arrives(gate, world, api):
    body = brotli.compress(gzip.compress(SECRET))
    api.answer = reply(body, 200, {"Content-Encoding": "gzip, BR"})

    assert gate.refusal(gate.get(world.api, "/", gate.bearer)) == "secret_echoed"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_compressed_reply_with_no_secret_arrives_byte_for_byte(gate, world, api, encoding):
    body = ENCODINGS[encoding][0](os.urandom(100_000) + b"text " * 50_000)
    api.answer = reply(body, 200, {"Content-Encoding": encoding})

    answer = gate.get(world.api, "/", gate.bearer | {"Accept-Encoding": encoding})

    assert api.requests[0]["Accept-Encoding"] == answer["Content-Encoding"] == encoding
    assert (answer.body, answer["Content-Length"]) == (body, str(len(body)))
    assert not gate.row(status=200).scrubbed


@pytest.mark.parametrize(
    ("offer", "sent"),
    [("gzip, compress, br;q=0.5, dcb", "gzip, br;q=0.5"), ("*", "identity"), ("lzma", "identity")],
)
def test_an_encoding_that_cannot_be_scanned_is_not_offered(gate, world, api, offer, sent):
    gate.get(world.api, "/", gate.bearer | {"Accept-Encoding": offer})

    assert api.requests[0]["Accept-Encoding"] == sent


UNSCANNABLE = {
    "unknown": reply(SECRET[::-1], 200, {"Content-Encoding": "compress"}),
    "mislabelled": reply(zlib.compress(SECRET), 200, {"Content-Encoding": "gzip"}),
    "second-header": reply(
        gzip.compress(SECRET), 200, {"Content-Encoding": "identity", "content-encoding": "gzip"}
    ),
    "transfer-coding": chunked_reply(
        [gzip.compress(SECRET)], {"Transfer-Encoding": "gzip, chunked"}
    ),
}


@pytest.mark.parametrize("answer", UNSCANNABLE.values(), ids=UNSCANNABLE)
def test_an_encoding_that_cannot_be_scanned_is_not_accepted(gate, world, api, answer):
    api.answer = answer

    answer = gate.get(world.api, "/", gate.bearer)

    assert answer.status == 502 or (answer.body, answer.complete) == (b"", False)
    assert gate.row(path="/").code in ("unscannable_reply", "upstream_protocol", "secret_echoed")


def bomb(encoding):
    """At least 256 MiB of zeros."""
    if encoding == "br":
        packer = brotli.Compressor(quality=1, lgwin=24)
        return b"".join(packer.process(bytes(1 << 24)) for _ in range(16)) + packer.finish()
    member = ENCODINGS[encoding.partition(",")[0]][0](bytes(1 << 22))
    return gzip.compress(member * 256) if "," in encoding else member * 256


@each_engine
@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd", "gzip,gzip"])
def test_a_decompression_bomb_does_not_exhaust_memory(gate, world, api, encoding):
    api.answer = reply(bomb(encoding), 200, {"Content-Encoding": encoding})
    assert gate.get(world.plain).status == 200  # the engine is loaded
    before = gate.exeat.peak_memory()

    answer = gate.get(world.api)

    assert answer.status == 502 or not answer.complete
    assert gate.row(port=api.port).code == "unscannable_reply"
    assert gate.exeat.peak_memory() - before < 64 << 20
    assert gate.get(world.plain).status == 200
