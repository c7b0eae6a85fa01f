"""Reads GraphQL over HTTP: each operation's type and root fields, whatever they are dressed in."""

import re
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

# In all of a request's documents, since parsing holds the event loop. Variables don't count.
MAX_TOKENS = 15_000
MAX_CHARACTERS = 128 * 1024  # a comment or a string costs time too, and at most one token

_KEYS = ("query", "operationName", "variables", "extensions")
_STORED = re.compile(r"(?i)persisted|(doc|document|operation|query)_?(id|hash)")
# Parsers differ on whether these end a comment, or the document, and so on what is code.
_AMBIGUOUS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x85\u2028\u2029]")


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
    if sum(map(len, documents)) > MAX_CHARACTERS:
        raise Unreadable(f"its documents are longer than {MAX_CHARACTERS} characters")
    return [call for text in documents for call in _calls(text, MAX_TOKENS // len(documents))]


def _document(message: Any) -> str:
    keys = bodies.members(message, _KEYS)
    extensions = keys.get("extensions")
    if extensions and isinstance(extensions, str):
        extensions = bodies.parse_json(extensions)
    extensions = bodies.members(extensions, ()) if extensions else {}
    # `id`, `documentId` and the like have the server run a document that we have not seen.
    if keys.keys() - set(_KEYS) or any(map(_STORED.search, extensions)):
        raise Unreadable("it names a stored query, or has keys that GraphQL does not define")
    if not isinstance(query := keys.get("query"), str):
        raise Unreadable("it has no query")
    return query


def _calls(text: str, max_tokens: int) -> Iterator[Call]:
    if _AMBIGUOUS.search(text):
        raise Unreadable("its document has a control character, or an unusual line end")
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
        if len(fields := dict.fromkeys(_root_fields(operation, fragments))) > bodies.MAX_CALLS:
            raise Unreadable(f"an operation has more than {bodies.MAX_CALLS} different root fields")
        for field in fields:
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
