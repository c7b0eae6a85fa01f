from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.errors import Code, Refusal
from sidecar.gate.frames import MAX_WAITING_FRAMES, FramedScrubber, grpc_frame, websocket_frame
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret

TOKEN = b"ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"
TEXT, CONTINUATION, PING, FINAL = 0x1, 0x0, 0x9, 0x80
SCRUBBER = Scrubber()
SCRUBBER.learn(Secret("github", TOKEN))

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
PAYLOADS = st.lists(st.sampled_from([TOKEN, TOKEN[:20], b" ", b"\0\xff", b"x" * 130]), max_size=4)
CUTS = st.lists(st.integers(0, 1000), max_size=6)


def websocket(first, payload):
    size = len(payload)
    if size < 126:
        return bytes([first, size]) + payload
    mark, width = (126, 2) if size < 2**16 else (127, 8)
    return bytes([first, mark]) + size.to_bytes(width) + payload


def grpc(payload, flag=0):
    return bytes([flag]) + len(payload).to_bytes(4) + payload


def masked(data):
    return data.replace(TOKEN, b"*" * len(TOKEN))


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


def fragmented(payload, cuts, ping):
    """One message, with a ping after each fragment."""
    *pieces, last = split(payload, cuts)
    kinds = [TEXT, *[CONTINUATION] * len(pieces)]
    frames = [*map(websocket, kinds, pieces), websocket(kinds[-1] | FINAL, last)]
    return b"".join(frame + websocket(PING | FINAL, ping) for frame in frames)


def assert_relayed(read_frame, sent, expected, cuts):
    """All of it must come out with no further input, or a conversation would stall."""
    for pieces in (split(sent, cuts), split(sent, range(len(sent)))):
        stream = FramedScrubber(SCRUBBER, read_frame)
        assert b"".join(map(stream.feed, pieces)) == expected
        assert stream.feed(b"", last=True) == b""
        assert stream.matched is (sent != expected)


@seeded
@given(st.lists(st.tuples(PAYLOADS.map(b"".join), CUTS), max_size=2), st.booleans(), CUTS)
def test_websocket_frames_keep_their_bytes_but_for_the_secret(messages, echoed, cuts):
    ping = TOKEN if echoed else b"ping"
    sent = b"".join(fragmented(payload, at, ping) for payload, at in messages)
    expected = b"".join(fragmented(masked(payload), at, masked(ping)) for payload, at in messages)
    assert_relayed(websocket_frame, sent, expected, cuts)


@seeded
@given(st.lists(PAYLOADS.map(b"".join), max_size=3), CUTS)
def test_grpc_messages_keep_their_bytes_but_for_the_secret(messages, cuts):
    sent = b"".join(map(grpc, messages)) + grpc(b"grpc-status: 0", flag=0x80)
    assert_relayed(grpc_frame, sent, masked(sent), cuts)


def test_a_long_frame_is_passed_on_as_it_comes():
    frame = websocket(TEXT | FINAL, b"word " * 20000 + TOKEN)
    stream = FramedScrubber(SCRUBBER, websocket_frame)
    early = stream.feed(frame[:-10])
    assert len(frame) - 200 < len(early) <= len(frame) - len(TOKEN)
    assert early + stream.feed(frame[-10:]) == masked(frame)


@pytest.mark.parametrize(
    ("read_frame", "sent", "code"),
    [
        (websocket_frame, websocket(0x40 | TEXT, b"x"), Code.UNSCANNABLE_REPLY),
        (websocket_frame, b"\x81\x81maskx", Code.UNSCANNABLE_REPLY),
        (websocket_frame, websocket(PING | FINAL, bytes(126)), Code.UPSTREAM_PROTOCOL),
        (
            websocket_frame,
            websocket(TEXT, TOKEN[:20]) + websocket(CONTINUATION, b"") * MAX_WAITING_FRAMES,
            Code.UNSCANNABLE_REPLY,
        ),
        (websocket_frame, websocket(TEXT, TOKEN[:20]), Code.UPSTREAM_CLOSED),
        (grpc_frame, grpc(b"x", flag=1), Code.UNSCANNABLE_REPLY),
        (grpc_frame, grpc(TOKEN)[:-1], Code.UPSTREAM_CLOSED),
        (grpc_frame, b"\0\0", Code.UPSTREAM_CLOSED),
    ],
    ids=["deflated", "masked", "long ping", "empty", "unfinished", "zipped", "cut", "cut header"],
)
def test_what_cannot_be_scanned_ends_the_stream(read_frame, sent, code):
    with pytest.raises(Refusal) as caught:
        FramedScrubber(SCRUBBER, read_frame).feed(sent, last=True)
    assert caught.value.code is code
