"""Reads GraphQL over HTTP: each operation's type and root fields, whatever they are dressed in."""

from collections.abc import Iterator
from typing import Any

from graphql import GraphQLError, parse
from graphql.language import (
    FieldNode,
    FragmentDefinitionNode,
    FragmentSpreadNode,
    InlineFragmentNode,
    OperationDefinitionNode,
)

from policies.questions import Call
from sidecar.gate import bodies
from sidecar.gate.bodies import Unreadable
from sidecar.gate.parse import Request

MAX_TOKENS = 15_000  # in all of a request's documents: parsing holds the event loop

_KEYS = ("query", "operationName", "variables", "extensions")


def read_calls(request: Request, body: str) -> list[Call]:
    """Every operation in a document counts, so it does not matter which one the server runs."""
    in_url = bodies.parameters(request)
    if not body:
        documents = [_document(in_url)]
    elif in_url:
        raise Unreadable("it has both a body and parameters")
    elif bodies.media_type(request) == "application/graphql":
        documents = [body]
    else:
        documents = [_document(each) for each in bodies.batch(bodies.read_json(request, body))]
    return [call for text in documents for call in _calls(text, MAX_TOKENS // len(documents))]


def _document(message: Any) -> str:
    keys = bodies.members(message, _KEYS)
    extensions = keys.get("extensions")
    if extensions and isinstance(extensions, str):
        extensions = bodies.parse_json(extensions)
    # `id`, `documentId` and the like have the server run a document that we have not seen.
    if keys.keys() - set(_KEYS) or "persisted" in repr(extensions).lower():
        raise Unreadable("it names a stored query, or has keys that GraphQL does not define")
    if not isinstance(query := keys.get("query"), str):
        raise Unreadable("it has no query")
    return query


def _calls(text: str, max_tokens: int) -> Iterator[Call]:
    try:
        definitions = parse(text, no_location=True, max_tokens=max_tokens).definitions
    except (GraphQLError, RecursionError):
        raise Unreadable(f"it is not a GraphQL document of at most {max_tokens} tokens") from None
    operations = [each for each in definitions if isinstance(each, OperationDefinitionNode)]
    fragments = {
        each.name.value: each for each in definitions if isinstance(each, FragmentDefinitionNode)
    }
    if not 0 < len(operations) <= bodies.MAX_CALLS:
        raise Unreadable(f"a document has 1 to {bodies.MAX_CALLS} operations")
    if len(operations) + len(fragments) != len(definitions):
        raise Unreadable("it repeats a fragment's name, or defines a type")
    for operation in operations:
        for field in _root_fields(operation, fragments):
            yield Call("graphql", operation.operation.value, bodies.name(field, "a field"))


def _root_fields(
    operation: OperationDefinitionNode, fragments: dict[str, FragmentDefinitionNode]
) -> list[str]:
    fields, spread = [], set()
    selections = list(operation.selection_set.selections)
    for selection in selections:  # grows as fragments are opened
        if isinstance(selection, FieldNode):
            fields.append(selection.name.value)  # the field itself, and not its alias
        elif isinstance(selection, InlineFragmentNode):
            selections += selection.selection_set.selections
        elif not isinstance(selection, FragmentSpreadNode) or selection.name.value not in fragments:
            raise Unreadable("it spreads a fragment that it does not define")
        elif selection.name.value not in spread:
            spread.add(selection.name.value)
            selections += fragments[selection.name.value].selection_set.selections
    if not fields:
        raise Unreadable("an operation selects no field")
    return fields
