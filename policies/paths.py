"""Every way in which a server might read a path.

The path is sent as it came. An allow rule must match all its readings and a deny rule any one, so
it does not matter which the upstream picks.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

from policies.errors import Code, Refusal
from policies.patterns import check_pattern

MAX_PATH = 16 * 1024
MAX_READINGS = 48
MAX_READ = 128 * 1024  # all of a path's readings together, since each takes time to judge

_PLAIN = re.compile(r"(?:/[\w~!$&'()*+,=:@.-]*[\w~!$&'()*+,=:@-])*+/?", re.ASCII)
_ESCAPE = re.compile(r"%([0-9A-Fa-f]{2})")
# Control bytes end a path early in C servers; %C0 and %C1 begin overlong UTF-8 for "." and "/".
_FORBIDDEN = re.compile(r"[\x00-\x20\x7f#?]|%00|%[Cc][01]|%[Ee]0%[89]|%[Ff]0%8|%[Uu]\w{4}")
_STRAY_PERCENT = re.compile("%(?![0-9A-Fa-f]{2}|[Uu])")
_DELIMITERS = "/\\;%?#"


def readings(path: str) -> tuple[str, ...]:
    """All readings of `path`, its plainest first. Most paths have one."""
    if len(path) > MAX_PATH or not path.startswith("/"):
        raise Refusal(
            Code.MALFORMED_REQUEST, f"a path starts with / and has at most {MAX_PATH} bytes"
        )
    if _PLAIN.fullmatch(path):
        return (path,)
    found = [normalise(path)]
    for reading in found:  # grows as we go: servers combine these habits in any order
        if _FORBIDDEN.search(reading):
            raise _ambiguous("holds a control byte or an invalid escape")
        for habit in _HABITS:
            other = habit(reading)
            if other not in found:
                found.append(other)
        if len(found) > MAX_READINGS:
            raise _ambiguous(f"can be read in more than {MAX_READINGS} ways")
        if sum(map(len, found)) > MAX_READ:
            raise _ambiguous("is too long to be read in so many ways")
    return tuple(found)


def normalise(path: str) -> str:
    """Spell each character one way: printable ASCII bare, delimiters as they came, all else %XX."""
    if not path.isascii():
        path = quote(path, safe=bytes(range(128)), errors="surrogateescape")
    return _ESCAPE.sub(_normalise_escape, _STRAY_PERCENT.sub("%25", path))


def path_pattern(text: str) -> str:
    """A rule's pattern, spelt as readings are. Raises `ValueError`."""
    if not text.startswith("/"):
        raise ValueError(f"{text!r} must start with /")
    if re.search(r"[?#\x00-\x1f\x7f]", text):
        raise ValueError(f"{text!r} must be a path alone: rules do not match a query or fragment")
    if "%2a" in text.lower():
        raise ValueError(f"{text!r} holds an escaped *; write a plain * to match it")
    return check_pattern(normalise(text.replace(" ", "%20")))


def fold(path: str) -> str:
    """What a deny rule compares: no escapes, no case, no final slash."""
    if "%" in path or not path.isascii():
        text = unicodedata.normalize("NFKC", unquote(path)).casefold()
        # Whatever ignores case by way of capitals, as Java does, takes both Turkish i's for i.
        text = text.replace("\u0131", "i").replace("i\u0307", "i")
        path = quote(text, safe=bytes(range(32, 127)))
    return path.lower().rstrip("/") or "/"


def folded(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(fold, paths)))


def _normalise_escape(match: re.Match[str]) -> str:
    character = chr(int(match[1], 16))
    bare = "!" <= character <= "~" and character not in _DELIMITERS
    return character if bare else match[0].upper()


def _remove_dot_segments(path: str) -> str:
    """RFC 3986 section 5.2.4."""
    segments = path.split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


def _trim_like_windows(path: str) -> str:
    """Windows drops the dots and spaces that end a file name."""
    segments = []
    for segment in path.replace("%20", " ").split("/"):
        bare = segment.rstrip(" ")
        segments.append(bare if bare in (".", "..") else bare.rstrip(". "))
    return "/".join(segments).replace(" ", "%20")


_HABITS: tuple[Callable[[str], str], ...] = (
    _remove_dot_segments,
    _trim_like_windows,
    lambda path: re.sub(r"(?<![.])(?<!%20)(?:\.|%20)*%20$", "", path),  # it may trim the end alone
    lambda path: re.sub("%0[9AD]", "", path),  # URL parsers drop these, and a route's $ skips one
    lambda path: re.sub("//+", "/", path),
    lambda path: path.replace("%2F", "/"),
    lambda path: path.replace("%5C", "\\"),
    lambda path: path.replace("\\", "/"),
    lambda path: path.replace("%3B", ";"),
    lambda path: re.sub(";[^/]*", "", path),  # servlet containers drop path parameters
    lambda path: path.partition(";")[0],
    lambda path: re.split("%3F|%23", path)[0],  # a proxy decodes, and the next hop parses anew
    lambda path: normalise(re.sub("%25(?=[0-9A-Fa-f]{2})", "%", path)),  # decoded twice
)


def _ambiguous(why: str) -> Refusal:
    return Refusal(Code.AMBIGUOUS_PATH, f"the path {why}", "send the path in its plainest form")
