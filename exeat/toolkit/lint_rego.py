"""Lint for a team's Rego. A mistake there is undefined, and an undefined deny rule denies nothing.

`opa check` knows types, but not values, and does not follow `input` into a function or an `every`.
So the syntax tree is also walked here, with each name bound to the part of `input` that it holds.
"""

import json
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from exeat.spelling import suggest
from exeat.toolkit.findings import Check, Finding
from exeat.toolkit.input_types import Part
from exeat.toolkit.places import Place
from exeat.toolkit.sources import Sources, copied
from policies.reads import INPUT_SCHEMA

MAX_NESTING = 12  # of helpers within helpers

type Node = dict[str, Any]
type Name = tuple[str, ...]  # below `data`


@dataclass(frozen=True, slots=True)
class Texts:
    """A literal string, or a collection of them."""

    values: tuple[str, ...]


type Value = Part | Texts | Name | None
type Scope = ChainMap[str, Value]


def lint_rego(paths: Sequence[Path], embedded: bool) -> list[Finding]:
    with copied(paths) as sources:
        by_opa = list(_type_errors(sources))
        modules = [
            sources.json("parse", "--format=json", "--json-include=locations", name)
            for name in sources.originals
            if name.endswith(".rego")
        ]
        data = _documents(sources) if embedded else None  # a server may hold data of its own
    ours = _Walk(modules, sources.originals, data).findings()
    # Through an import or a helper, opa blames the name's last use, so the walk's line is kept.
    said = {_misspelling(finding) for finding in ours if finding.check is Check.UNKNOWN_FIELD}
    findings = ours + [each for each in by_opa if _misspelling(each) not in said]
    return [each for each in findings if embedded or each.check is not Check.GLOB_MATCH]


def _misspelling(finding: Finding) -> tuple[Path, str]:
    """The file and the field, with which each message about an unknown one begins."""
    return finding.place.file, finding.message.partition(" is not ")[0]


def _documents(sources: Sources) -> Node:
    roots = (f"--data={root}" for root in sources.roots)
    answer = sources.json("eval", "--format=json", "--ignore=*.rego", *roots, "data")
    return dict(answer["result"][0]["expressions"][0]["value"])


def _type_errors(sources: Sources) -> Iterator[Finding]:
    done = sources.opa(
        "check", "--format=json", "--max-errors=-1", f"--schema={INPUT_SCHEMA}", *sources.roots
    )
    if done.returncode == 0:
        return
    try:
        errors = json.loads(done.stderr or done.stdout)["errors"]
    except (ValueError, KeyError):
        raise sources.failure(done.stdout + done.stderr) from None
    for error in errors:
        where, message = error.get("location") or {}, error["message"]
        if error.get("code") != "rego_type_error" or where.get("file") not in sources.originals:
            at = f"{where['file']}:{where.get('row', 1)}: " if "file" in where else ""
            raise sources.failure(at + message)
        place, details = Place(sources.originals[where["file"]], where["row"]), error.get("details")
        if message.startswith("undefined ref"):
            wrong = str(details["ref"][details["pos"]]["value"])
            fix = suggest(wrong, map(str, details.get("oneOf") or ()), "fields here")
            yield Finding(place, Check.UNKNOWN_FIELD, f"{wrong!r} is not a field here", fix)
        else:
            if message == "match error":
                kinds = [(details.get(side) or {}).get("type", "value") for side in "ab"]
                message = f"the types {kinds[0]} and {kinds[1]} are never equal"
            fix = "`exeat policy schema --input` gives each field's type"
            yield Finding(place, Check.WRONG_TYPE, message, fix)


class _Walk:
    def __init__(self, modules: list[Node], originals: dict[str, Path], data: Node | None) -> None:
        self._originals = originals
        self._data = data
        self._found: list[Finding] = []
        self._rules: dict[Name, list[tuple[Node, Scope]]] = {}
        self._known: dict[str, Value] = {}
        self._nesting = 0
        scopes: dict[Name, dict[str, Value]] = {}
        self._packages = scopes.keys()
        self._imports: list[tuple[Node, Scope]] = []
        for module in modules:
            package = tuple(step["value"] for step in module["package"]["path"][1:])
            siblings = scopes.setdefault(package, {"input": Part.whole(), "data": ()})
            scope: Scope = ChainMap({}, siblings)
            self._imports += [(each, scope) for each in module.get("imports", ())]
            for rule in module.get("rules", ()):
                first, *rest = rule["head"]["ref"]  # of `a.b[c]`, only `a.b` is a name
                fixed = takewhile(lambda step: step["type"] == "string", rest)
                steps = [step["value"] for step in (first, *fixed)]
                siblings[steps[0]] = (*package, steps[0])
                self._rules.setdefault((*package, *steps), []).append((rule, scope))

    def findings(self) -> list[Finding]:
        for imported, scope in self._imports:
            path = imported["path"]
            last = path["value"][-1]["value"] if path["type"] == "ref" else path["value"]
            scope[imported.get("alias") or last] = self._term(path, scope)
        for name in self._rules:
            self._call(name, [])
        return self._found

    def _report(self, node: Node, check: Check, message: str, fix: str) -> None:
        if (where := node.get("location")) and where["file"] in self._originals:
            place = Place(self._originals[where["file"]], where["row"])
            self._found.append(Finding(place, check, message, fix))

    def _call(self, name: Name, arguments: list[Value]) -> Value:
        """Walk a rule or function, and return its value if all its definitions agree on one."""
        key = repr((name, [each.name if isinstance(each, Part) else each for each in arguments]))
        if key not in self._known and self._nesting < MAX_NESTING:
            self._known[key] = None
            self._nesting += 1
            values = [
                value
                for rule, scope in self._rules[name]
                for value in self._rule(rule, scope, arguments)
            ]
            self._nesting -= 1
            if all(value == values[0] for value in values):
                self._known[key] = values[0]
        return self._known.get(key)

    def _rule(self, rule: Node | None, outer: Scope, arguments: list[Value]) -> Iterator[Value]:
        while rule:
            scope, head = outer.new_child(), {"ref": []} | rule["head"]
            for index, parameter in enumerate(head.get("args", ())):
                given = arguments[index] if index < len(arguments) else None
                self._bind(parameter, given, scope)
                if parameter["type"] == "string":
                    self._compare(parameter, given, self._term(parameter, scope))
            self._body(rule.get("body", ()), scope)
            self._term(head.get("key"), scope)
            value = self._term(head.get("value"), scope)
            is_whole = "key" not in head and all(
                each["type"] == "string" for each in head["ref"][1:]
            )
            yield value if is_whole else None
            rule = rule.get("else")

    def _body(self, body: Sequence[Node], scope: Scope) -> None:
        for expression in body:
            terms = expression["terms"]
            if "with" in expression:  # `input` is then whatever the author made up
                continue
            if isinstance(terms, list):
                self._operation(terms, scope)
            elif "symbols" in terms:
                for symbol in terms["symbols"]:
                    self._some(symbol, scope)
            elif "domain" in terms:
                inner = scope.new_child()
                self._bind(terms["key"], None, inner)
                self._bind(terms["value"], _item(self._term(terms["domain"], scope)), inner)
                self._body(terms["body"], inner)
            else:
                self._term(terms, scope)

    def _some(self, symbol: Node, scope: Scope) -> None:
        if symbol["type"] != "call":
            self._bind(symbol, None, scope)
            return
        _, *keys, item, collection = symbol["value"]
        self._bind(item, _item(self._term(collection, scope)), scope)
        for key in keys:
            self._bind(key, None, scope)

    def _bind(self, target: Node | None, value: Value, scope: Scope) -> None:
        if target and target["type"] == "var":
            scope[target["value"]] = value
        elif target and target["type"] == "array":
            for each in target["value"]:
                self._bind(each, None, scope)

    def _term(self, term: Node | None, scope: Scope) -> Value:
        kind, value = (term.get("type", ""), term.get("value")) if term else ("", None)
        if not term or value is None:
            return None
        if kind == "string":
            return Texts((value,))
        if kind in ("var", "ref"):
            return self._reference(value if kind == "ref" else [term], scope)
        if kind == "call":
            return self._operation(value, scope)
        if kind in ("array", "set"):
            items = [self._term(item, scope) for item in value]
            texts = [text for item in items if isinstance(item, Texts) for text in item.values]
            return Texts(tuple(texts)) if all(each["type"] == "string" for each in value) else None
        if kind == "object":
            for pair in value:
                for each in pair:
                    self._term(each, scope)
        elif kind.endswith("comprehension"):
            self._body(value["body"], inner := scope.new_child())
            for key in ("term", "key", "value"):
                self._term(value.get(key), inner)
        elif kind == "templatestring":
            for part in value.get("parts") or ():
                self._body([part if "terms" in part else {"terms": part}], scope)
        return None

    def _reference(self, steps: list[Node], scope: Scope) -> Value:
        first, *rest = steps
        found = scope.get(first["value"]) if first["type"] == "var" else self._term(first, scope)
        for step in rest:
            found = self._step(self._evaluated(found), step, scope)
        return self._evaluated(found)

    def _evaluated(self, found: Value) -> Value:
        if isinstance(found, tuple) and found in self._rules:
            is_function = "args" in self._rules[found][0][0]["head"]
            return found if is_function else self._call(found, [])
        return found

    def _step(self, found: Value, step: Node, scope: Scope) -> Value:
        key = step["value"] if step["type"] == "string" else None
        index = self._term(step, scope)
        if isinstance(found, Texts):
            self._compare(step, index, found)  # as in `writes[input.request.method]`
            return found
        if not isinstance(found, Part):
            return self._below_data(found, key, step) if found is not None and key else None
        if key is not None and found.fields and key not in found.fields:
            message = f"{key!r} is not a field of {found.name}, so this is always undefined"
            self._report(step, Check.UNKNOWN_FIELD, message, suggest(key, found.fields, "fields"))
        return found.below(key)

    def _below_data(self, name: Name, key: str, step: Node) -> Value:
        """A rule's or a package's name so far, or else what the data documents hold there."""
        defined = (*self._rules, *self._packages)
        keys = {each[len(name)] for each in defined if each[: len(name)] == name and each != name}
        if key in keys or self._data is None:
            return (*name, key)
        document: Any = self._data
        for each in name:
            document = document.get(each, {}) if isinstance(document, dict) else {}
        if not isinstance(document, dict):
            return None
        if key not in document:
            message = f"{key!r} is not a rule or a document in {'.'.join(('data', *name))}"
            fix = suggest(key, sorted({*keys, *document}), "names here")
            self._report(step, Check.UNKNOWN_FIELD, message, fix)
            return None
        items = document[key] if isinstance(document[key], list) else [document[key]]
        return Texts(tuple(items)) if all(isinstance(each, str) for each in items) else (*name, key)

    def _operation(self, terms: list[Node], scope: Scope) -> Value:
        operator, *operands = terms
        name = ".".join(str(step["value"]) for step in operator["value"])
        if name == "assign":
            self._bind(operands[0], self._term(operands[1], scope), scope)
            return None
        values = [self._term(operand, scope) for operand in operands]
        free = [each for each in operands if each["type"] == "var" and each["value"] not in scope]
        if name == "eq" and free:
            self._bind(free[0], values[0] or values[1], scope)
        elif name in ("eq", "equal", "neq"):
            self._compare(operands[0], *values[:2])
        elif name == "internal.member_2":
            self._compare(operands[0], values[0], _item(values[1]))
        elif name == "object.get" and isinstance(found := values[0], Part):
            key = operands[1]
            for step in key["value"] if key["type"] == "array" else [key]:
                found = self._step(found, step, scope)
        elif name == "glob.match":
            self._report(
                operands[0],
                Check.GLOB_MATCH,
                "in Wasm, glob.match misses some text that it matches in opa, such as /v1.0/$batch",
                "use startswith, endswith or regex.match",
            )
        elif isinstance(function := self._term(operator, scope), tuple):
            return self._call(function, values) if function in self._rules else None
        return None

    def _compare(self, node: Node, one: Value, other: Value) -> None:
        for part, texts in ((one, other), (other, one)):
            if isinstance(part, Part) and isinstance(texts, Texts):
                for text in texts.values:
                    if why := part.objection(text):
                        message = f"{part.name} is never {json.dumps(text)}"
                        self._report(node, Check.IMPOSSIBLE_VALUE, message, why)


def _item(collection: Value) -> Value:
    if isinstance(collection, Part):
        return collection.below(None)
    return collection if isinstance(collection, Texts) else None
