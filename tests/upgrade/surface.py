"""Prints what the exeat on PYTHONPATH offers its users, one fact a line."""

import contextlib
import dataclasses
import enum
import inspect
import io
import json

import exeat
import exeat.plugin
from exeat.cli import COMMANDS, main, parser_for


def commands():
    for name in COMMANDS:
        for action in parser_for(name)._actions:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield f"command {name} {flag}"
                if action.option_strings:
                    yield f"command {name} {flag} takes {action.nargs}"
                    yield f"command {name} {flag} defaults to {action.default}"
                if action.required:
                    yield f"required: command {name} {flag}"
                yield from (f"command {name} {flag} {each}" for each in action.choices or ())


def keys(name, *options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["policy", "schema", *options])
    whole = json.loads(printed.getvalue())

    def walk(path, schema, above):
        if not isinstance(schema, dict):
            return
        if (ref := schema.get("$ref")) and ref not in above:
            _, group, member = ref.split("/")
            yield from walk(path, whole[group][member], {*above, ref})
        for key, inner in schema.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from walk(f"{path}.{key}", inner, above)
        for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
            yield from walk(path, inner, above)
        below = [schema.get("items"), schema.get("additionalProperties")]
        for inner in (*below, *schema.get("patternProperties", {}).values()):
            yield from walk(f"{path}.*", inner, above)
        yield from (f"required: {path}.{key}" for key in schema.get("required", ()))
        yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
        if "default" in schema:
            yield f"{path} defaults to {schema['default']}"

    return walk(name, whole, set())


def python(path, thing):
    yield path
    if isinstance(thing, enum.EnumType):
        yield from (f"{path}.{each.name} is {each.value}" for each in thing)
    elif inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        yield from (f"{path}.{each.name}" for each in fields)
        yield from (
            f"required: {path}.{each}" for each in getattr(thing, "__abstractmethods__", ())
        )
        for name, member in inspect.getmembers(thing):
            if name == "__init__" or not name.startswith("_"):
                yield from python(f"{path}.{name}", None if inspect.isclass(member) else member)
    elif inspect.isfunction(thing):
        for place, each in enumerate(inspect.signature(thing).parameters.values()):
            yield f"{path} takes {each.name}"
            if each.kind is each.POSITIONAL_OR_KEYWORD:
                yield f"{path} takes {each.name} at {place}"
            if each.default is each.empty and each.kind <= each.KEYWORD_ONLY:
                yield f"required: {path} {each.name}"


if __name__ == "__main__":
    print(exeat.__file__, *commands(), *keys("config"), *keys("input", "--input"), sep="\n")
    for module in (exeat, exeat.plugin):
        for name in module.__all__:
            print(*python(f"{module.__name__}.{name}", getattr(module, name)), sep="\n")
