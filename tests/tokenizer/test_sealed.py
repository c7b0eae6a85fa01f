import pytest

from policies.errors import ExeatError, Refusal
from tokenizer.sealed import OpenKey, Sealed, new_open_key

KEY = OpenKey(new_open_key())
SECRET = Sealed(b"two\nlines \xff", ("api.test", "*.example.test:8443"), 1_800_000_000)
TEXT = SECRET.seal(KEY.seal_key)


def test_what_is_sealed_opens_the_same_and_never_prints():
    assert Sealed.open(TEXT, KEY) == SECRET
    assert "lines" not in repr(SECRET)


def test_it_lasts_until_its_expiry():
    assert SECRET.lifetime(SECRET.expires - 5) == 5
    with pytest.raises(Refusal, match="expired at 2027-01-15 08:00 UTC"):
        SECRET.lifetime(SECRET.expires)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SECRET.seal(OpenKey(new_open_key()).seal_key), "another key"),
        (TEXT[:-8], "damaged"),
        ("v2" + TEXT[2:], "a newer one"),
        (TEXT[3:], "not what `exeat seal` prints"),
    ],
    ids=["other key", "cut", "newer", "no version"],
)
def test_what_does_not_open_says_why(text, words):
    with pytest.raises(Refusal, match=words):
        Sealed.open(text, KEY)


@pytest.mark.parametrize("key", ["abc", "0" * 64])
def test_nothing_is_sealed_to_what_is_no_key(key):
    with pytest.raises(ExeatError, match="not a seal key"):
        SECRET.seal(key)
