"""The JSON Schema of `exeat.yaml`, for editors. It is made from the models that load the file.

It takes what the loader takes, so it is as lenient. The loader checks more than a schema can.
"""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic.json_schema import JsonSchemaValue as Schema

from exeat.config.model import VERSION, ConfigFile
from policies.model import LOWER_CASE, ONE_OR_MANY

_NOTHING = {"type": "null"}
_TEXT = {"type": "string"}


def config_schema() -> Schema:
    schema = ConfigFile.model_json_schema(schema_generator=_Lenient)
    for name, section in schema["properties"].items():
        words = section.pop("description", name)
        if name == "version":
            schema["properties"][name] = {"description": words, "enum": [VERSION, str(VERSION)]}
        else:  # a section may have all its lines commented out
            schema["properties"][name] = {"description": words, "anyOf": [section, _NOTHING]}
    rules = schema["$defs"]["Capability"]["properties"]["allow"]["anyOf"]
    schema["$defs"]["AgentConfig"]["properties"]["allow"]["anyOf"] = [{"const": "inherit"}, *rules]
    _open_to_kinds(schema["$defs"]["SecretConfig"])
    return {"$schema": _Lenient.schema_dialect, **schema, "title": "exeat.yaml"}


def _open_to_kinds(secret: Schema) -> None:
    """A kind has keys of its own, and may come from another package. A preset fills keys in."""
    del secret["additionalProperties"]
    secret["else"] = {
        "required": secret["required"],
        "propertyNames": {"enum": [*secret["properties"]]},
    }
    secret["if"] = {"anyOf": [{"required": ["kind"]}, {"required": ["preset"]}]}
    secret["required"] = ["source"]


class _Lenient(GenerateJsonSchema):
    """The loader reads each value as text, and an editor takes `007` or `on` for another type."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        text = Path(__file__).with_name("schema_words.yaml").read_bytes()
        self._words: dict[str, dict[str, str]] = yaml.safe_load(text)

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": r"^\s*\+?\d"}

    def bool_schema(self, schema: Any) -> Schema:
        words = _any_case(["true", "false", "yes", "no", "on", "off", *"tfyn01"])
        return {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}, words]}

    def dict_schema(self, schema: Any) -> Schema:
        values = self.generate_inner(schema["values_schema"])
        keys = self.generate_inner(schema["keys_schema"])
        return {"type": "object", "propertyNames": keys, "additionalProperties": values}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])  # a default is held parsed, not as written

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_plain_schema(self, schema: Any) -> Schema:
        return {}

    def function_before_schema(self, schema: Any) -> Schema:
        function, inner = schema["function"]["function"], self.generate_inner(schema["schema"])
        if function is ONE_OR_MANY.func:
            listed = next((each for each in inner.get("anyOf", ()) if "items" in each), inner)
            return {"anyOf": [inner, listed["items"], _NOTHING]}
        if function is LOWER_CASE.func:
            return {"anyOf": [inner, _any_case(inner["enum"])]} if "enum" in inner else inner
        if schema["schema"]["type"] == "model-fields" and not _expands(function, "a.example"):
            return inner
        # A size, a duration, or a mapping's one important value in its place.
        lists = [{"type": "array", "items": _TEXT}] if _expands(function, ["a"]) else []
        return {"anyOf": [inner, _TEXT, *lists]}

    def model_schema(self, schema: Any) -> Schema:
        made = super().model_schema(schema)
        keyed = made if "properties" in made else made["anyOf"][0]
        keyed["additionalProperties"] = made.pop("additionalProperties")
        for key, value in keyed["properties"].items():
            if words := self._describe(schema["cls"], key):
                keyed["properties"][key] = value | {"description": words}
        return made

    def _describe(self, model: type[BaseModel], key: str) -> str | None:
        """From `schema_words.yaml` or, for a key that isn't there, from the field's docstring."""
        family = [each for each in model.__mro__ if key in getattr(each, "model_fields", ())]
        for each in family:
            if words := self._words.get(each.__name__, {}).get(key):
                return words
        return next(filter(None, (_docstring(each, key) for each in family)), None)


def _docstring(model: type, key: str) -> str | None:
    for field, after in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(model)).body[0])):
        match field, after:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(words))):
                if name == key:
                    return inspect.cleandoc(words)
    return None


def _expands(validator: Callable[[Any], Any], short: object) -> bool:
    """Whether a validator turns a short spelling into keys and values."""
    with suppress(ValueError, AttributeError):
        return isinstance(validator(short), dict)
    return False


def _any_case(words: list[str]) -> Schema:
    spelt = ("".join(f"[{char}{char.upper()}]" for char in word) for word in words)
    return _TEXT | {"pattern": rf"^\s*({'|'.join(spelt)})\s*$"}
