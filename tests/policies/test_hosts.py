import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.errors import Code, Refusal
from policies.hosts import Endpoint, HostPattern, canonical_host, is_address, parse_endpoint
from tests.fuzz import hosts as fuzz

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("API.GitHub.com.", "api.github.com"),
        ("_acme.a-b.test", "_acme.a-b.test"),
        ("Bücher.test", "xn--bcher-kva.test"),
        ("faß.test", "xn--fa-hia.test"),
        ("\uff41pi\u3002test", "api.test"),
        ("2130706433", "127.0.0.1"),
        ("0x7F.1", "127.0.0.1"),
        ("0177.0.0.1.", "127.0.0.1"),
        ("\uff11\uff12\uff17.0.0.1", "127.0.0.1"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("[::ffff:7f00:1]", "127.0.0.1"),
        ("1.2.3.4.test", "1.2.3.4.test"),
    ],
)
def test_each_spelling_comes_to_one(text, host):
    assert canonical_host(text) == host


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..test", "a.test..", "-a.test", "a b.test", "a.test\n", "a\0.test", "*.test"),
        *("a%2e.test", "me@a.test", "a.test/", "a.test\\b.test", "a\u200d.test", "\ud800.test"),
        *("1.2.3.4.5", "256.0.0.1", "4294967296", "08.0.0.1", "1_0.0.0.1", "a.1", "0x"),
        *("[a.test]", "[1.2.3.4]", "[::1", "fe80::1%eth0", "a" * 64 + ".test", "a." * 127 + "a"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_what_is_not_a_host_is_refused(text):
    with pytest.raises(Refusal) as caught:
        canonical_host(text)
    assert caught.value.code is Code.BAD_HOST


def test_an_endpoint_has_a_port():
    assert parse_endpoint("A.test", 443) == Endpoint("a.test", 443)
    assert parse_endpoint("[::1]:8443", 443) == Endpoint("::1", 8443)
    assert Endpoint("::1", 443).authority(443) == "[::1]"
    for bad in ("a.test", "a.test:", "a.test:0", "a.test:65536", "a.test:+1", "a.test:1:2", "::1"):
        with pytest.raises(Refusal):
            parse_endpoint(bad)


def test_an_error_never_repeats_a_password():
    with pytest.raises(Refusal) as refused:
        parse_endpoint("me:hunter2@a.test", 443)
    with pytest.raises(ValueError, match=r"write host: a.test, and paths: \[/x\]") as pasted:
        HostPattern.parse("https://me:hunter2@a.test/x?key=hunter2")
    assert "hunter2" not in f"{refused.value} {pasted.value}"


def test_a_wildcard_matches_whole_labels_below_the_name():
    names = ("a.b.test", "x.a.b.test", "b.test", "ab.test", "a.b.test.evil.test")
    pattern = HostPattern.parse(" *.B.test:8443 ")
    assert str(pattern) == "*.b.test:8443"
    assert [name for name in names if pattern.matches(name)] == ["a.b.test", "x.a.b.test"]
    assert all(map(HostPattern.parse("*").matches, names))


@pytest.mark.parametrize("text", ["a*.test", "a.*.test", "*.*.test", ".a.test", "*.0.0.1", "*."])
def test_a_misplaced_wildcard_is_an_error(text):
    with pytest.raises(ValueError, match=r"\*|not a valid host"):
        HostPattern.parse(text)


PIECES = [*"aZ09_-.:[]%@ ß\u3002\uff11\u00ad\u212a", "0x", "xn--", "::", "ffff", "255", ":443"]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=10).map("".join))
def test_any_text_is_refused_or_has_one_lasting_form(text):
    fuzz.check(text.encode(errors="surrogatepass"))


NUMBERS = st.builds(
    str.format,
    st.sampled_from(["{:d}", "0{:o}", "0x{:x}", "0X00{:X}"]),
    st.integers(0, 300) | st.integers(0, 2**33),
)


@seeded
@given(st.lists(NUMBERS, min_size=1, max_size=5).map(".".join))
def test_numbers_are_read_as_the_c_library_reads_them(text):
    try:
        address = socket.inet_ntoa(socket.inet_aton(text))
    except OSError:
        with pytest.raises(Refusal):
            canonical_host(text)
    else:
        assert canonical_host(text) == address
        assert is_address(address)
