"""Injecting every annotated pod template in a stream of YAML documents.

A template is known by its shape, so Lists and custom resources need no table of kinds. A document
with nothing to inject is passed on as it was written.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from exeat.config import Config
from exeat.kubernetes.injection import inject
from exeat.kubernetes.layout import PREFIX, Json
from policies.errors import ExeatError

MAX_VALUES = 1_000_000  # in one document, with its aliases written out
MAX_DEPTH = 100

# As kubectl splits a stream.
_SEPARATOR = re.compile(r"(^---[ \t]*(?:#.*)?(?:\r?\n|\Z))", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
# Left bare, these may be numbers or booleans to Kubernetes' parser, and are text to PyYAML.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]*[0-9][0-9a-fA-FoOxX_.+-]*")
_WORD = re.compile(r"\S")


class _Bare(str):
    """An ambiguous word that had no quotes, such as `0o644`. It gets none."""


class _Loader(yaml.SafeLoader):
    """Reads as Kubernetes does, for which a date or `12:30` is text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if tag == f"{_TAG}str" and implicit[0] and _AMBIGUOUS.fullmatch(value):
            return "!bare"
        is_number = tag in (f"{_TAG}int", f"{_TAG}float")
        is_text = tag in (f"{_TAG}timestamp", f"{_TAG}value") or (is_number and ":" in value)
        return f"{_TAG}str" if is_text else tag


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    quoted = not isinstance(text, _Bare) and _AMBIGUOUS.fullmatch(text)
    style = "|" if "\n" in text else '"' if quoted else None
    return dumper.represent_scalar(f"{_TAG}str", str(text), style)


_Loader.add_constructor("!bare", lambda _, node: _Bare(node.value))
_Dumper.add_representer(str, _text)
_Dumper.add_representer(_Bare, _text)


def inject_stream(text: str, config: Config) -> tuple[str, int]:
    """The new text, and how many templates were injected."""
    pieces, count, line = _SEPARATOR.split(text), 0, 1
    for index, piece in enumerate(pieces):
        documents = [] if index % 2 else _read(piece, line)
        line += piece.count("\n")
        if injected := _inject_all(documents, config, "a document"):
            pieces[index] = yaml.dump_all(
                documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30
            )
            count += injected
    return "".join(pieces), count


def _read(text: str, first_line: int) -> list[Any]:
    try:
        documents = _json_objects(text) or [yaml.load(text, _Loader)]
        return [_unshared(each, iter(range(MAX_VALUES)), 0) for each in documents]
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        raise ExeatError(f"line {line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise ExeatError(f"the document at line {first_line} can't be read: {cause}") from None


def _json_objects(text: str) -> list[Any]:
    """One after another, as jq writes them. YAML would also misread JSON's tabs and surrogates."""
    found, text, at = [], text.strip(), 0
    with suppress(json.JSONDecodeError):
        while text.startswith("{", at):
            value, end = json.JSONDecoder().raw_decode(text, at)
            found.append(value)
            at = word.start() if (word := _WORD.search(text, end)) else end
    return found if at == len(text) else []


def _unshared(value: Any, allowance: Iterator[int], depth: int) -> Any:
    """With a copy for each alias, so that a change to one container stays there."""
    if next(allowance, None) is None or depth > MAX_DEPTH:
        raise ValueError(f"it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {key: _unshared(each, allowance, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_unshared(each, allowance, depth + 1) for each in value]
    return value


def _inject_all(value: Any, config: Config, owner: str) -> int:
    if isinstance(value, list):
        return sum(_inject_all(each, config, owner) for each in value)
    if not isinstance(value, dict):
        return 0
    if "kind" in value and isinstance(metadata := value.get("metadata"), dict):
        owner = f"{value['kind']} {metadata.get('name') or metadata.get('generateName', '')}"
    if _is_pod(value):
        return _inject_one(value, config, owner) if _is_annotated(value) else 0
    count = sum(_inject_all(each, config, owner) for each in value.values())
    if not count and _is_annotated(value) and _holds_pod(value):
        raise ExeatError(
            f"{owner} has exeat's annotations, and its pods don't",
            "move them to the metadata of the pod's template",
        )
    return count


def _inject_one(pod: Json, config: Config, owner: str) -> int:
    try:
        pod.update(inject(pod, config, keep_placeholders=True))
    except ExeatError as error:
        raise ExeatError(f"{owner}: {error.reason}", error.hint) from None
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has a wrong type"
        raise ExeatError(
            f"{owner} is not a valid pod: {cause}", "`kubectl apply --dry-run=server` says where"
        ) from None
    return 1


def _is_pod(value: Json) -> bool:
    return isinstance(spec := value.get("spec"), dict) and isinstance(spec.get("containers"), list)


def _holds_pod(value: Any) -> bool:
    return isinstance(value, dict) and (_is_pod(value) or any(map(_holds_pod, value.values())))


def _is_annotated(value: Json) -> bool:
    metadata = value.get("metadata")
    annotations = metadata.get("annotations") if isinstance(metadata, dict) else None
    return isinstance(annotations, dict) and any(
        str(k).lower().startswith(PREFIX) for k in annotations
    )
