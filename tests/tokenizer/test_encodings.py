import contextlib
import gzip
import io
import random
import tracemalloc
import zlib
from itertools import pairwise

import brotli
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.errors import Code, Refusal
from tokenizer.scrub import BURST, MAX_HELD, Scrubber, scannable
from tokenizer.secret import Secret

TOKEN = b"ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"
TEXT = b"".join(b"line %d of an ordinary reply\n" % number for number in range(40))
ENCODINGS = ["gzip", "deflate", "bare deflate", "br", "zstd", "gzip, br", "zstd, deflate, gzip"]
WINDOW_BITS = {"gzip": 31, "deflate": 15, "bare deflate": -15}
SCRUBBER = Scrubber()
SCRUBBER.learn(Secret("github", TOKEN))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def compress(encoding, *parts):
    """One flushed chunk for each part, and one more that ends the stream."""
    for name in encoding.split(", "):
        if name == "br":
            stream = brotli.Compressor(quality=4)
            parts = [*(stream.process(part) + stream.flush() for part in parts), stream.finish()]
            continue
        if name == "zstd":
            stream = zstandard.ZstdCompressor(write_checksum=True).compressobj()
            mode = zstandard.COMPRESSOBJ_FLUSH_BLOCK
        else:
            stream, mode = zlib.compressobj(wbits=WINDOW_BITS[name]), zlib.Z_SYNC_FLUSH
        parts = [*(stream.compress(part) + stream.flush(mode) for part in parts), stream.flush()]
    return parts


def readable(encoding, data):
    """All that a client can get out of the start of a stream."""
    for name in reversed(encoding.split(", ")):
        if name == "br":
            data = brotli.Decompressor().process(data)
        elif name == "zstd":
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        else:
            data = zlib.decompressobj(WINDOW_BITS[name]).decompress(data)
    return data


def body_of(encoding):
    return SCRUBBER.body(encoding.removeprefix("bare ").encode())


def relay(encoding, data, cuts=()):
    """What reaches the client, and the code that cut the reply off, if any."""
    body, arrived = body_of(encoding), b""
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    try:
        for start, end in pairwise(edges):
            arrived += body.feed(data[start:end])
        return arrived + body.feed(b"", last=True), None
    except Refusal as refusal:
        assert body.matched == (refusal.code is Code.SECRET_ECHOED)
        return arrived, refusal.code


def byte_by_byte(encoding, data):
    return relay(encoding, data, range(len(data)))


CUTS = st.lists(st.integers(0, 9999), max_size=40)


@pytest.mark.parametrize("encoding", ENCODINGS)
class TestEachEncoding:
    @seeded
    @given(st.lists(st.binary(max_size=200) | st.just(TOKEN[:-2] + b"!"), max_size=5), CUTS)
    def test_a_clean_reply_arrives_byte_for_byte(self, encoding, parts, cuts):
        data = b"".join(compress(encoding, *parts))
        assert relay(encoding, data, cuts) == (data, None)

    @seeded
    @given(st.binary(max_size=200), st.integers(0, len(TOKEN)), CUTS)
    def test_no_split_lets_any_of_a_secret_through(self, encoding, before, split, cuts):
        data = b"".join(compress(encoding, before + TOKEN[:split], TOKEN[split:] + TEXT))
        arrived, code = relay(encoding, data, cuts)
        assert code is Code.SECRET_ECHOED
        assert before.startswith(readable(encoding, arrived))

    def test_nor_does_a_byte_at_a_time(self, encoding):
        data = b"".join(compress(encoding, TEXT, b"key: " + TOKEN[:20], TOKEN[20:]))
        arrived, code = byte_by_byte(encoding, data)
        assert code is Code.SECRET_ECHOED
        assert readable(encoding, arrived) in (TEXT, TEXT + b"key: ")
        assert TOKEN[:4] not in arrived

    def test_each_event_is_passed_on_at_once(self, encoding):
        events = [b"data: %d\n\n" % number for number in range(50)]
        body = body_of(encoding)
        for chunk in compress(encoding, *events)[: len(events)]:
            assert body.feed(chunk) == chunk

    def test_a_secret_deep_in_a_large_reply_is_found(self, encoding):
        large = random.Random(1).randbytes(200_000) + TEXT * 1000
        clean, echo = (b"".join(compress(encoding, large + end)) for end in (b"", TOKEN))
        assert relay(encoding, clean, [70_000]) == (clean, None)
        assert relay(encoding, echo)[1] is Code.SECRET_ECHOED

    def test_an_empty_body_is_fine(self, encoding):
        assert relay(encoding, b"") == (b"", None)

    def test_a_corrupt_or_short_reply_is_refused(self, encoding):
        data = b"".join(compress(encoding, TEXT))
        assert relay(encoding, b"\xff" * 50) == (b"", Code.UNSCANNABLE_REPLY)
        assert relay(encoding, data[: len(data) // 2])[1] is Code.UNSCANNABLE_REPLY

    def test_a_secret_after_the_end_does_not_arrive(self, encoding):
        data = b"".join(compress(encoding, TEXT))
        for arrived, code in (
            byte_by_byte(encoding, data + TOKEN),
            relay(encoding, data + TOKEN, [len(data) + 20]),
        ):
            assert code is not None
            assert data.startswith(arrived)

    @seeded
    @given(st.integers(0, 9999), st.binary(min_size=1, max_size=8), CUTS)
    def test_damage_gives_a_refusal_or_the_same_bytes(self, encoding, place, junk, cuts):
        data = bytearray(b"".join(compress(encoding, TEXT)))
        place %= len(data)
        data[place : place + len(junk)] = junk
        arrived, code = relay(encoding, bytes(data), cuts)
        assert data.startswith(arrived) if code else data == arrived


@pytest.mark.parametrize(
    ("encoding", "pack", "gap"),
    [
        ("gzip", gzip.compress, b""),
        ("gzip", gzip.compress, bytes(5)),
        ("zstd", zstandard.compress, b""),
        ("zstd", zstandard.compress, b"\x50\x2a\x4d\x18\x02\0\0\0hi"),
    ],
)
def test_every_member_is_scanned(encoding, pack, gap):
    clean = pack(TEXT) + gap + pack(b"") + pack(bytes(300_000))
    assert byte_by_byte(encoding, clean) == relay(encoding, clean) == (clean, None)
    echo = pack(TOKEN[:9]) + gap + pack(TOKEN[9:])
    assert byte_by_byte(encoding, echo)[1] is relay(encoding, echo)[1] is Code.SECRET_ECHOED


def test_harmless_bytes_after_gzip_are_kept():
    data = gzip.compress(TEXT) + b"\r\n<!-- served in 3 ms -->"
    assert byte_by_byte("gzip", data) == (data, None)


def test_a_secret_in_a_gzip_file_name_or_a_skippable_frame_does_not_arrive():
    with gzip.GzipFile(TOKEN.decode(), "wb", fileobj=(named := io.BytesIO())) as file:
        file.write(TEXT)
    skippable = b"\x50\x2a\x4d\x18" + len(TOKEN).to_bytes(4, "little") + TOKEN
    assert byte_by_byte("gzip", named.getvalue()) == (b"", Code.SECRET_ECHOED)
    assert byte_by_byte("zstd", skippable) == (b"", Code.SECRET_ECHOED)


def test_a_refused_reply_stays_refused():
    body = body_of("gzip")
    for chunk in compress("gzip", TOKEN, TEXT):
        with pytest.raises(Refusal):
            body.feed(chunk)


@pytest.mark.parametrize("encoding", [b"compress", b"dcb", b"gzip, x", b"gzip,gzip,gzip,gzip"])
def test_an_unknown_encoding_is_refused_before_any_body(encoding):
    with pytest.raises(Refusal) as refusal:
        SCRUBBER.body(encoding)
    assert refusal.value.code is Code.UNSCANNABLE_REPLY


def test_other_spellings_of_an_encoding_are_understood():
    assert relay(" X-GZip ,identity", gzip.compress(TOKEN))[1] is Code.SECRET_ECHOED
    assert relay("Identity", TOKEN) == (b"*" * len(TOKEN), None)


@pytest.mark.parametrize("encoding", ["gzip", "br", "zstd", "gzip, gzip"])
def test_a_bomb_is_refused_in_little_memory(encoding):
    bomb = b"".join(compress(encoding, *[bytes(BURST // 4)] * 8))
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        assert relay(encoding, bomb, range(0, len(bomb), 1000))[1] is Code.UNSCANNABLE_REPLY
        assert tracemalloc.get_traced_memory()[1] < 8 << 20


def test_a_bomb_of_empty_steps_is_refused():
    bomb = gzip.compress(gzip.compress(b"") * 50_000)
    assert relay("gzip, gzip", bomb)[1] is Code.UNSCANNABLE_REPLY


def test_a_zstd_window_above_the_limit_is_refused():
    def frame(window_log):
        parameters = zstandard.ZstdCompressionParameters(window_log=window_log)
        stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
        return stream.compress(TEXT) + stream.flush()

    assert relay("zstd", frame(23))[1] is None
    assert relay("zstd", frame(24))[1] is Code.UNSCANNABLE_REPLY


def test_bytes_that_never_clear_are_not_kept_without_limit():
    body = body_of("gzip")
    body.feed(gzip.compress(TEXT))
    with pytest.raises(Refusal, match="decodes to nothing"):
        body.feed(b"x" * (MAX_HELD + 1))


@pytest.mark.parametrize(
    ("offer", "narrowed"),
    [
        (b"gzip,deflate, br, zstd", b"gzip,deflate, br, zstd"),
        (b"GZIP;q=1.0, dcb, compress; q=0.5, identity; q=0.1", b"GZIP;q=1.0, identity; q=0.1"),
        (b"br, *", b"br"),
        (b"*", b"identity"),
        (b"", b"identity"),
        (b"gzip;x=lzma", b"identity"),
    ],
)
def test_only_scannable_encodings_are_offered(offer, narrowed):
    assert scannable(offer) == narrowed
