"""A GraphQL server that runs whatever reaches it. `ran` lists the fields that it resolved."""

import json
from urllib.parse import parse_qsl, urlsplit

from graphql import build_schema, graphql_sync

from tests.support.upstream import Upstream, reply

SCHEMA = build_schema("""
    type Query { viewer: String, salaries: String, audit: String }
    type Mutation { addComment(body: String): String, deleteRepo: String }
""")
JSON = {"Content-Type": "application/json"}


class GraphqlServer(Upstream):
    def reset(self):
        super().reset()
        self.answer, self.ran = self._execute, []

    def _execute(self, request, _wire):
        if not request.body:
            asked = dict(parse_qsl(urlsplit(request.target).query))
        elif request["Content-Type"] == "application/graphql":
            asked = {"query": request.body.decode()}
        else:
            asked = json.loads(request.body)
        results = [self._run(each) for each in (asked if isinstance(asked, list) else [asked])]
        return reply(json.dumps(results if isinstance(asked, list) else results[0]), headers=JSON)

    def _run(self, asked):
        def resolve(_, info, **__):
            self.ran.append(info.field_name)
            return "done"

        options = {"variable_values": asked.get("variables"), "field_resolver": resolve}
        name = asked.get("operationName")
        return graphql_sync(SCHEMA, asked["query"], operation_name=name, **options).formatted
