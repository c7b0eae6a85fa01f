"""OpenShell's globs as exeat's patterns.

Its Rego matches with `glob.match` and `/` as the separator: `*` stays within a segment and may be
empty, and `/a/**` needs the slash. In exeat, `/a/**` matches `/a` too.
"""

import re
from collections.abc import Iterable

from exeat.toolkit.importing import Inexpressible

_SPECIAL = re.compile(r"[?\[\]{}\\]")


def allowed_paths(glob: str) -> list[str]:
    """Patterns that match nothing that `glob` does not."""
    if glob in ("**", "/**"):
        return ["/**"]
    segments = glob.split("/")
    partial = any("**" in each and each != "**" for each in segments)
    if segments[0] or partial or _SPECIAL.search(glob):
        raise Inexpressible(f"a pattern can't match {glob}")
    pattern = "/".join("*/**" if each == "**" else each for each in segments)
    return [pattern.removesuffix("*/**"), pattern] if segments[-1] == "**" else [pattern]


def denied_paths(glob: str) -> tuple[list[str], bool]:
    """Patterns that match all that `glob` does, and whether they stop there."""
    if not glob.startswith("/"):
        return ["/**"], glob == "**"
    segments: list[str] = []
    exact = True
    for each in glob.split("/"):
        if _SPECIAL.search(each) or ("**" in each and each != "**"):
            return ["/".join([*segments, "**"])], False  # a class or a choice may hold a slash
        segments.append(each)
        exact &= each != "**" or glob == "/**"
    if segments[-1] == "*":  # which matches the folder itself, with its slash
        return ["/".join(segments), "/".join(segments[:-1]) or "/"], False
    return ["/".join(segments)], exact


def has_class(value: object) -> bool:
    """Whether any text in `value` needs more than `*`."""
    if isinstance(value, dict | list):
        return any(map(has_class, value.values() if isinstance(value, dict) else value))
    return bool(_SPECIAL.search(str(value)))


def names(globs: Iterable[object], deny: bool) -> list[str]:
    """Of tools, fields or methods."""
    found = []
    for glob in map(str, globs):
        if special := _SPECIAL.search(glob):
            if not deny:
                raise Inexpressible(f"a pattern can't match {glob}")
            glob = glob[: special.start()] + "*"
        found.append("**" if glob in ("*", "**") else re.sub(r"\*+", "*", glob))
    return found
