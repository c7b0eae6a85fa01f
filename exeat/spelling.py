"""Guessing what a mistyped name was meant to be."""

from collections.abc import Iterable

MAX_LISTED = 12


def suggest(word: str, known: Iterable[str], plural: str) -> str:
    """The nearest known word as a question, or else all of them."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    if close := get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=0.65):
        return f"did you mean {by_lower[close[0]]}?"
    if not by_lower:
        return f"there are no {plural}"
    names = list(by_lower.values())
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return f"the {plural} are {', '.join(names[:MAX_LISTED])}{more}"
