"""The OpenAPI 3.1 document of a table of routes."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from exeat import __version__
from exeat.service.routing import Audience, Route

_REFERENCE = "#/components/schemas/"

type Schema = dict[str, Any]


class Problem(BaseModel):
    """Any answer that is not a success."""

    code: str
    reason: str
    hint: str
    retry_after: int | None = None


def document(routes: Iterable[Route], title: str) -> dict[str, Any]:
    listed = sorted((route for route in routes if not route.page), key=lambda route: route.path)
    wanted: list[tuple[tuple[int, str], JsonSchemaMode, TypeAdapter[Any]]] = [
        ((index, name), "serialization" if name == "return" else "validation", adapter)
        for index, route in enumerate(listed)
        for name, adapter in route.adapters.items()
    ]
    wanted.append(((-1, "problem"), "serialization", TypeAdapter(Problem)))
    made, shared = TypeAdapter.json_schemas(wanted, ref_template=f"{_REFERENCE}{{model}}")
    schemas = {key: schema for (key, _), schema in made.items()}
    paths: dict[str, dict[str, Any]] = {}
    for index, route in enumerate(listed):
        own = {name: schemas[index, name] for name in route.adapters}
        path = re.sub(r"\{(\w+):[^/]*\}", r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, own, shared["$defs"])
    problem = {"description": "Why not.", "content": _json(schemas[-1, "problem"])}
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": __version__},
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "responses": {"Problem": problem},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, own: dict[str, Schema], shared: dict[str, Schema]) -> dict[str, Any]:
    area = route.handler.__module__.rpartition(".")[2]
    summary, _, more = (inspect.getdoc(route.handler) or "").partition("\n\n")
    operation = {
        "operationId": f"{area}.{route.handler.__name__}",
        "tags": [area],
        "summary": " ".join(summary.split()),
        "description": f"{more}\n\nFor: {', '.join(route.to)}.".strip(),
        "x-exeat-roles": list(route.to),
        "security": [] if Audience.ANYONE in route.to else [{"bearer": []}],
        "parameters": _parameters(route, own, shared),
        "responses": _success(route, own) | {"default": {"$ref": "#/components/responses/Problem"}},
    }
    if "form" in own:
        content: Schema = {"application/x-www-form-urlencoded": {"schema": own["form"]}}
    else:
        content = _json(own["body"]) if "body" in own else {route.consumes: {}}
    sends = "form" in own or "body" in route.wants
    streams = "request" in route.wants and route.method == "PUT"
    return operation | (
        {"requestBody": {"required": True, "content": content}} if sends or streams else {}
    )


def _parameters(route: Route, own: dict[str, Schema], shared: dict[str, Schema]) -> list[Schema]:
    found = [
        {"name": name, "in": "path", "required": True, "schema": own.get(name, {"type": "string"})}
        for name in route.path_names
    ]
    query = shared[own["query"]["$ref"].removeprefix(_REFERENCE)] if "query" in own else {}
    return found + [
        {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": each}
        for name, each in query.get("properties", {}).items()
    ]


def _success(route: Route, own: dict[str, Schema]) -> Schema:
    if route.types.get("return") is type(None):
        return {"204": {"description": "Done."}}
    content = _json(own["return"]) if "return" in own else {route.produces: {}}
    return {"200": {"description": "The result.", "content": content}}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
