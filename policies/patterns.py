"""Patterns over slash-separated names: URL paths, repositories and git refs.

`*` is one segment, or part of one as in `*.tgz`. `**` is any number of segments, or none.
They are compiled here because `glob.match` in OPA's Wasm disagrees with OPA itself.
"""

import re
from collections.abc import Iterable
from os.path import commonprefix

MAX_PATTERN = 1024
MAX_WILDCARDS = 16

type Compiled = dict[str, object]

_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")  # to RE2 and to Python alike


def check_pattern(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN or pattern.count("*") > MAX_WILDCARDS:
        raise ValueError(f"a pattern has at most {MAX_PATTERN} characters and {MAX_WILDCARDS} *")
    if any("**" in segment and segment != "**" for segment in pattern.split("/")):
        raise ValueError(f"in {pattern!r}, ** must be a whole segment, as in /repos/acme/**")
    return pattern


def compile_pattern(pattern: str) -> Compiled:
    """The form that the built-in Rego reads. `pattern` starts with a slash.

    Wasm compiles a regular expression anew for each decision, at several times the cost of all the
    rest. So the common shapes avoid one, and others first look for their longest literal part.
    """
    if "*" not in pattern:
        return {"exact": pattern}
    folder = pattern.removesuffix("/**")
    if "*" not in folder:
        return {"exact": folder, "below": folder + "/"}
    literal = max(pattern.split("*"), key=len).strip("/")
    segments = folder.split("/")
    if all(segment == "*" or "*" not in segment for segment in segments):
        return {"holds": literal, "segments": segments, "open": folder != pattern}
    return {"holds": literal, "regex": _regex(pattern)}


def literal_prefix(patterns: Iterable[str]) -> str:
    """What everything that any of the patterns matches starts with."""
    starts = [pattern.partition("*")[0].removesuffix("/") for pattern in patterns]
    return commonprefix(starts)  # noqa: RUF071 - by characters is what is wanted


def covers(wide: str, narrow: str) -> bool:
    """Whether all that `narrow` matches is matched by `wide`. May say no to a true but odd case."""
    parts = narrow.split("/")
    reached = {0}  # how many of narrow's segments wide's segments so far can account for
    for segment in wide.split("/"):
        if segment == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and _covers(segment, parts[at])}
        if not reached:
            return False
    return len(parts) in reached


def _covers(segment: str, part: str) -> bool:
    """With no regular expression: an agent may write both, and Python's would backtrack."""
    if "*" not in segment:
        return segment == part
    first, *middle, last = segment.split("*")
    if part == "**" or (segment == "*" and not part):
        return False
    at = len(first)
    for literal in middle:
        if (at := part.find(literal, at)) < 0:
            return False
        at += len(literal)
    return part.startswith(first) and part[at:].endswith(last)


def _regex(pattern: str) -> str:
    body = "".join(
        "(?:/.*)?" if segment == "**" else "/" + _segment_regex(segment)
        for segment in pattern.split("/")[1:]
    )
    return f"(?s)^{body}$"


def _segment_regex(segment: str) -> str:
    if segment == "*":
        return "[^/]+"
    return "[^/]*".join(_SPECIAL.sub(r"\\\g<0>", literal) for literal in segment.split("*"))
