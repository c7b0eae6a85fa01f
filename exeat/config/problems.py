"""Saying what is wrong with a file: the line, the key and the likely fix, and never a secret."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from exeat.config.document import Location, Node, Problem, key_path
from exeat.config.model import VERSION, ConfigFile
from exeat.spelling import suggest
from policies.errors import ExeatError

MAX_SHOWN = 30
MAX_IN_WORDS = 3
EMPTY = "this is empty; fill it in or remove it"

_MAPPING = "this must be keys and values; check the indentation, and the space after each colon"
_LIST = "this must be a list, like [a, b]"
_NUMBER = "this must be a whole number, with no comma or unit"
_WORDING = {
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
    "tuple_type": _LIST,
    "bool_type": "write true or false",
    "bool_parsing": "write true or false",
    "int_type": _NUMBER,
    "int_parsing": _NUMBER,
    "path_type": "this must be one path",
    "string_type": "this must be one value; if it holds [, { or a colon and a space, quote it",
    "string_pattern_mismatch": "a name is up to 64 letters, digits, dots, hyphens and underscores",
    "literal_error": "write {expected}",
    "too_long": "this may hold {max_length} items at most",
    "too_short": "this may not be empty",
    "less_than_equal": "this may be {le} at most",
    "greater_than_equal": "this must be {ge} or more",
    "value_error": "{error}",
}
# Tokens have a long run of letters with a digit or a change of case in it. Words and hosts don't.
_RUN = re.compile(r"[A-Za-z0-9+=_-]{16,}")
_RANDOM = re.compile(r"[0-9].*[A-Za-z].*[0-9]|[0-9]{16}|([a-z][A-Z].*){3}|[A-Za-z0-9]{20}")


def failure(path: Path, problems: Iterable[Problem]) -> ExeatError:
    lines = [describe(path, problem) for problem in sorted(set(problems))]
    if len(lines) == 1:
        return ExeatError(lines[0])
    more = [f"and {len(lines) - MAX_SHOWN} more"] if len(lines) > MAX_SHOWN else []
    return ExeatError("\n  ".join([f"{path} has {len(lines)} problems", *lines[:MAX_SHOWN], *more]))


def describe(path: Path, problem: Problem) -> str:
    text = f"{problem.key}: {problem.text}" if problem.key else problem.text
    return f"{path}:{problem.line}: {_masked(text)}"


def in_words(error: ValidationError, top: type[BaseModel]) -> str:
    """For data that came from no file, and so has no lines."""
    details = error.errors(include_url=False)[:MAX_IN_WORDS]
    texts = (
        f"{key_path(each['loc']) or 'the top level'}: {_wording(each, top)}" for each in details
    )
    return "; ".join("".join(filter(str.isprintable, _masked(text))) for text in texts)


def _masked(text: str) -> str:
    return _RUN.sub(lambda run: "<hidden>" if _RANDOM.search(run[0]) else run[0], text[:1000])


def problem_at(root: Node, location: Location, text: str) -> Problem:
    line, found = root.locate(location)
    return Problem(line, key_path(found), text)


def from_validation(error: ValidationError, root: Node) -> Iterator[Problem]:
    details = error.errors(include_url=False)
    # A misspelt key is one mistake, though it also leaves the right key missing.
    meant = {_unknown_key(detail) for detail in details if detail["type"] == "extra_forbidden"}
    for detail in details:
        location = detail["loc"]
        if detail["type"] == "missing" and f"unknown key; did you mean {location[-1]}?" in meant:
            continue
        yield problem_at(root, location, _wording(detail))


def _wording(detail: ErrorDetails, top: type[BaseModel] = ConfigFile) -> str:
    kind, location = detail["type"], detail["loc"]
    if kind == "extra_forbidden":
        return _unknown_key(detail, top)
    if kind == "missing":
        if location == ("version",):
            return f"the file must state its format; add version: {VERSION} at the top"
        return f"the key {location[-1]} is missing; add it"
    if detail["input"] is None:
        return EMPTY
    wording = _WORDING.get(kind, detail["msg"])
    for name, value in detail.get("ctx", {}).items():
        wording = wording.replace(f"{{{name}}}", str(value))
    return wording


def _unknown_key(detail: ErrorDetails, top: type[BaseModel] = ConfigFile) -> str:
    *parents, key = map(str, detail["loc"])
    if detail["input"] is None and ":" in key:
        return "a key's colon needs a space after it"
    if detail["input"] is None and not key[:1].isalpha():
        return "inside { }, a comma ends a value; put a list in [ ], and no comma in a number"
    models = _models_along(parents, top)
    hint = suggest(key, models[-1].model_fields, "keys here")
    if not hint.endswith("?"):
        if any(key in model.model_fields for model in models):
            return "this key belongs further out; indent it less"
        for name, field in models[-1].model_fields.items():
            if (inner := _model_in(field.annotation)) and key in inner.model_fields:
                return f"unknown key here; if it belongs under {name}, indent it more"
    return f"unknown key; {hint}"


def _models_along(location: list[str], top: type[BaseModel]) -> list[type[BaseModel]]:
    models = [top]
    steps = iter(location)
    for step in steps:
        field = models[-1].model_fields.get(step)
        if field and (inner := _model_in(field.annotation)):
            models.append(inner)
            if get_origin(field.annotation) is dict:
                next(steps, None)  # the user's own name, which may well be `budget`
    return models


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
