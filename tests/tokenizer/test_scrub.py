import base64
import html
import json
import random
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenizer.matcher import MAX_LITERAL
from tokenizer.scrub import MAX_VALUES, Scrubber
from tokenizer.secret import MAX_SECRET, Secret

TOKEN = b"ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"
AWKWARD = 'p/a+s=s &w"o\\r<d>é~???'
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def scrubber_of(*values):
    scrubber = Scrubber()
    for number, value in enumerate(values):
        scrubber.learn(Secret(f"s{number}", value))
    return scrubber


def streamed(scrubber, data, cuts):
    body = scrubber.body()
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    output = b"".join(body.feed(data[start:end]) for start, end in pairwise(edges))
    return output + body.feed(b"", last=True), body.matched


def test_a_clean_piece_is_the_same_object():
    data = b"nothing to see: " + TOKEN[:-1]
    assert scrubber_of(TOKEN).scrub(data) is data
    assert scrubber_of(TOKEN).body().feed(data, last=True) is data
    assert Scrubber().body().feed(data) is data


@pytest.mark.parametrize(
    "form",
    [
        AWKWARD,
        quote(AWKWARD),
        quote(AWKWARD, safe=""),
        quote(AWKWARD, safe="").lower(),
        quote_plus(AWKWARD),
        json.dumps(AWKWARD)[1:-1],
        json.dumps(AWKWARD, ensure_ascii=False)[1:-1],
        json.dumps(AWKWARD)[1:-1].replace("/", "\\/"),
        'p/a+s=s \\u0026w\\"o\\\\r\\u003cd\\u003eé~???',
        html.escape(AWKWARD),
        base64.b64encode(AWKWARD.encode()).decode().rstrip("="),
        base64.urlsafe_b64encode(AWKWARD.encode()).decode().rstrip("="),
        quote(base64.b64encode(AWKWARD.encode()).rstrip(b"="), safe=""),
    ],
)
def test_each_form_is_masked_at_equal_length_even_byte_by_byte(form):
    scrubber, data = scrubber_of(AWKWARD.encode()), f"\0<{form}>".encode()
    expected = b"\0<" + b"*" * len(form.encode()) + b">"
    assert scrubber.scrub(data) == expected
    assert streamed(scrubber, data, range(len(data))) == (expected, True)


@seeded
@given(st.binary(max_size=9), st.binary(max_size=9))
def test_base64_is_masked_whatever_surrounds_the_value(before, after):
    scrubbed = scrubber_of(TOKEN).scrub(base64.b64encode(before + TOKEN + after))
    assert scrubbed.count(b"*") >= len(TOKEN) * 4 // 3 - 1


def test_a_value_stored_with_its_scheme_is_masked_without_it():
    assert scrubber_of(b"Bearer " + TOKEN).scrub(TOKEN) == b"*" * len(TOKEN)


@pytest.mark.parametrize("size", [MAX_LITERAL, MAX_LITERAL + 1, MAX_SECRET])
def test_a_long_value_is_masked_whole(size):
    value = base64.b64encode(random.Random(size).randbytes(size))[:size]
    output, _ = streamed(scrubber_of(value), b"abc" + value + b"def", range(size + 6))
    assert output == b"abc" + b"*" * size + b"def"


OVERLAPPING = [TOKEN, TOKEN[-9:] + b"-and-more", b"abababab", AWKWARD.encode()]
PARTS = st.one_of(
    st.binary(max_size=20),
    st.sampled_from([*OVERLAPPING, b"-and-more", b"ab", b"\n", b"x" * 600]),
    st.integers(1, len(TOKEN)).map(lambda size: TOKEN[:size]),
)


@seeded
@given(st.lists(PARTS, max_size=12).map(b"".join), st.lists(st.integers(0, 9999), max_size=30))
def test_any_split_of_any_input_masks_exactly_the_values(data, cuts):
    expected = bytearray(data)
    for value in OVERLAPPING:
        for start in range(len(data)):
            if data.startswith(value, start):
                expected[start : start + len(value)] = b"*" * len(value)
    assert streamed(scrubber_of(*OVERLAPPING), data, cuts) == (expected, expected != data)


def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one():
    scrubber = scrubber_of(TOKEN)
    for size in range(len(TOKEN)):
        right, wrong = b'{"a": "' + TOKEN[:size], b'{"a": "' + b"x" * size
        assert scrubber.body().feed(right) == scrubber.body().feed(wrong) == b'{"a": "'


@pytest.mark.parametrize("event", [b"data: ghp_\n\n", b"data: caf\xc3\xa9 \r\n", b"a\r"])
def test_a_lines_end_always_flushes(event):
    assert scrubber_of(TOKEN, AWKWARD.encode()).body().feed(event) == event


def test_an_endless_word_is_not_held_back_whole():
    assert len(scrubber_of(TOKEN).body().feed(b"x" * 100_000)) > 100_000 - MAX_LITERAL


def test_a_value_loaded_later_applies_to_an_open_stream():
    scrubber = Scrubber()
    body = scrubber.body()
    assert body.feed(b"hello\n") == b"hello\n"
    scrubber.learn(Secret("late", TOKEN))
    assert body.feed(TOKEN[:9]) + body.feed(TOKEN[9:] + b"\n") == b"*" * len(TOKEN) + b"\n"


def test_only_the_oldest_values_of_a_rotating_secret_are_forgotten():
    scrubber = scrubber_of(TOKEN)
    values = [b"rotated-value-%03d" % number for number in range(MAX_VALUES + 1)]
    for value in values:
        scrubber.learn(Secret("rotating", value))
    assert [value for value in [TOKEN, *values] if scrubber.scrub(value) == value] == values[:1]


def test_one_requests_values_are_masked_wherever_they_overlap():
    scrubber = Scrubber().also([b"abababab"])
    assert scrubber.scrub(b"<" + b"ab" * 11 + b"a> abababab") == b"<" + b"*" * 22 + b"a> ********"
