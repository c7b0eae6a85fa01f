import re
from fnmatch import fnmatchcase
from itertools import product

import pytest

from policies.patterns import MAX_PATTERN, MAX_WILDCARDS, check_pattern, covers
from policies.questions import Question
from tests.policies.asking import decide, judge_of


def reference(pattern, text):
    """What the documentation says, with no regular expression of ours."""

    def fits(wanted, names):
        if not wanted:
            return not names
        if wanted[0] == "**":
            return any(fits(wanted[1:], names[at:]) for at in range(len(names) + 1))
        glob = "?*" if wanted[0] == "*" else wanted[0].replace("[", "[[]")
        return bool(names) and fnmatchcase(names[0], glob) and fits(wanted[1:], names[1:])

    return fits(pattern.split("/"), text.split("/"))


def joined(segments, most):
    sizes = range(1, most + 1)
    return ["/" + "/".join(parts) for size in sizes for parts in product(segments, repeat=size)]


PATTERNS = joined(["a", "*", "**", "a*", "*.b"], 3)
PATHS = joined(["a", "ab", "a.b", ""], 3)


def matched_by_wasm(pattern, paths):
    judge = judge_of({"allow": {"host": "a.test", "paths": pattern}})
    asked = (Question("https", "a.test", 443, ("GET",), (path,)) for path in paths)
    return [each.paths[0] for each in asked if decide(judge, each).allow]


@pytest.mark.slow
def test_every_small_pattern_matches_as_documented():
    for pattern in PATTERNS:
        expected = [path for path in PATHS if reference(pattern, path)]
        assert matched_by_wasm(pattern, PATHS) == expected, pattern


@pytest.mark.parametrize("name", ["$batch", "Users(1)", "a.b", "a+", "[ab]", "{a,b}", "a|b", "^a"])
@pytest.mark.parametrize("shape", ["/v/{}", "/v/{}/**", "/*/{}", "/**/{}*"])
def test_only_a_star_is_special(name, shape):
    others = ["/v/a", "/v/b", "/v/aa", "/v/axb", "/v/Users1", "/v/batch"]
    assert matched_by_wasm(shape.format(name), [f"/v/{name}", *others]) == [f"/v/{name}"]


def test_a_pattern_covers_another_only_if_it_matches_all_that_the_other_does():
    matches = {each: {path for path in PATHS if reference(each, path)} for each in PATTERNS}
    for wide, narrow in product(PATTERNS, repeat=2):
        assert not covers(wide, narrow) or matches[narrow] <= matches[wide], (wide, narrow)
    for pattern in PATTERNS:
        assert covers(pattern, pattern) and covers("/**", pattern)
        assert {path for path in PATHS if covers(pattern, path)} == matches[pattern]


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        ("/a**", "** must be a whole segment"),
        ("/***", "** must be a whole segment"),
        ("/*" * (MAX_WILDCARDS + 1), "at most"),
        ("/" * (MAX_PATTERN + 1), "at most"),
    ],
    ids=["glued", "three", "stars", "long"],
)
def test_a_bad_pattern_says_why(pattern, why):
    with pytest.raises(ValueError, match=re.escape(why)):
        check_pattern(pattern)


def test_comparing_two_patterns_does_not_backtrack():
    wide = check_pattern("/" + "a*" * MAX_WILDCARDS + "b")  # a sub-agent's parent may write both
    assert not covers(wide, "/" + "a" * 1000)
    assert covers(wide, "/" + "a" * 1000 + "b")
