"""A GraphQL server behind rules that tell a read from a write."""

import gzip

import pytest
from graphql import get_introspection_query

from tests.support.graphql import JSON, GraphqlServer
from tests.support.intents import HOST, serving
from tests.support.programs import program

pytestmark = pytest.mark.slow

RULES = {
    "allow": [
        {"paths": "/graphql", "graphql": {"operations": "query"}},
        {"paths": "/graphql", "graphql": {"operations": "mutation", "fields": "add*"}},
        {"paths": "/open/**"},
        {"paths": "/open/v2", "graphql": {"operations": "query"}},
    ],
    "deny": [
        {"paths": "/graphql", "graphql": {"operations": "query", "fields": "salaries"}},
        {"paths": "/open/api", "graphql": {"operations": "mutation"}},
    ],
}
REGO = """
deny contains "the audit trail is for people" if {
    some call in input.request.graphql
    call == {"operation": "query", "field": "audit"}
}
"""
DELETE = "mutation { deleteRepo }"


@pytest.fixture(scope="module")
def started(tmp_path_factory, ca):
    program("opa")
    with (
        GraphqlServer(ca.server_context(HOST)) as server,
        serving(tmp_path_factory.mktemp("graphql"), ca, server.port, REGO, **RULES) as served,
    ):
        server.http = served.http
        yield server


@pytest.fixture
def server(started):
    started.ran.clear()
    started.requests.clear()
    return started


def post(query, **more):
    return {"json": {"query": query, **more}}


def raw(content, headers=JSON):
    return {"content": content, "headers": headers}


def send(server, request, path="/graphql"):
    method = "POST" if request.keys() & {"json", "content", "data"} else "GET"
    return server.http.request(method, path, **request)


def refusal(server, request, path="/graphql"):
    answer = send(server, request, path)
    assert (server.requests, server.ran) == ([], [])
    return answer.json()


@pytest.mark.parametrize(
    ("request_", "ran"),
    [
        (post("{ viewer }"), ["viewer"]),
        (post("{ salaries: viewer }"), ["viewer"]),
        (post("# mutation { deleteRepo }\r\n{ viewer }"), ["viewer"]),
        (post("{ ...A } fragment A on Query { ... on Query { viewer } }"), ["viewer"]),
        (post("{ viewer }", variables=None, extensions={"client": {"name": "x"}}), ["viewer"]),
        (post(f'mutation {{ addComment(body: "{DELETE}") }}'), ["addComment"]),
        (
            post("mutation($b: String) { addComment(body: $b) }", variables={"b": "x" * 900_000}),
            ["addComment"],
        ),
        ({"params": {"query": "{ viewer }"}}, ["viewer"]),
        (raw("{ viewer }", {"Content-Type": "application/graphql"}), ["viewer"]),
        (
            {"json": [{"query": "{ viewer }"}, {"query": "mutation { addComment }"}]},
            ["viewer", "addComment"],
        ),
    ],
)
def test_what_is_allowed_runs(server, request_, ran):
    assert send(server, request_).status_code == 200
    assert server.ran == ran


def test_introspection_is_a_query(server):
    assert send(server, post(get_introspection_query())).status_code == 200


MUTATIONS = {
    "plain": post(DELETE),
    "alias": post("mutation { addComment: deleteRepo }"),
    "second field": post("mutation { addComment deleteRepo }"),
    "fragments": post(
        "mutation { ...A } fragment A on Mutation { ...B } fragment B on Mutation { deleteRepo }"
    ),
    "inline fragment": post("mutation { ... @include(if: true) { deleteRepo } }"),
    "cycle": post("mutation { ...A } fragment A on Mutation { ...A deleteRepo }"),
    "second operation": post("query A { viewer } mutation B { deleteRepo }", operationName="B"),
    "batch": {"json": [{"query": "{ viewer }"}, {"query": DELETE}]},
    "get": {"params": {"query": DELETE}},
    "escapes": raw('{"\\u0071uery": "\\u006dutation { deleteRepo }"}'),
    "bare document": raw(DELETE, {"Content-Type": "application/graphql"}),
}


@pytest.mark.parametrize("form", MUTATIONS)
def test_a_mutation_does_not_run_however_it_is_dressed(server, form):
    said = refusal(server, MUTATIONS[form])
    assert said["code"] == "not_allowed"
    assert "mutation deleteRepo" in said["reason"]
    assert refusal(server, MUTATIONS[form], "/open/api")["code"] == "denied_by_rule"


UNREADABLE = {
    "not json": raw('{"query": "{ viewer }"'),
    "not graphql": post("{ viewer"),
    "not utf-8": raw(b'{"query": "{ viewer }\xff"}'),
    "no query": {"json": {"variables": {}}},
    "empty batch": {"json": []},
    "repeated key": raw(f'{{"query": "{{ viewer }}", "query": "{DELETE}"}}'),
    "key in another case": post("{ viewer }", Query=DELETE),
    "repeated parameter": {"params": [("query", "{ viewer }"), ("query", DELETE)]},
    "body and parameter": post("{ viewer }") | {"params": {"query": DELETE}},
    "form": {"data": {"query": DELETE}},
    "another charset": raw(
        '{"query": "{ viewer }"}', {"Content-Type": "application/json;charset=utf-7"}
    ),
    "compressed": raw(
        gzip.compress(b'{"query": "{ viewer }"}'), JSON | {"Content-Encoding": "gzip"}
    ),
    "stored by id": post("{ viewer }", documentId="delete"),
    "stored by hash": post("{ viewer }", extensions={"persistedQuery": {"sha256Hash": "ab"}}),
    "stored by extension": post("{ viewer }", extensions={"operationId": "app/delete"}),
    "stored, by get": {"params": {"query": "{ viewer }", "extensions": '{"persistedQuery": {}}'}},
    "comment that some parsers end": post(f"{{ viewer }} #\u2028{DELETE}"),
    "comment that some parsers don't": post("#\r{ viewer }"),
    "repeated fragment": post("{ ...A } fragment A on Query { viewer } fragment A on Query { a }"),
    "missing fragment": post("{ ...A }"),
    "body too large": post("{ viewer }", variables={"b": "x" * 2**20}),
    "document too long": post("{ viewer }" + "#\n" * 70_000),
    "too many tokens": post("{" + " viewer" * 16_000 + "}"),
    "too many fields": post("{" + "".join(f" f{number}" for number in range(101)) + "}"),
    "nested too deep": post("{a" * 4000 + "}" * 4000),
    "batch too long": {"json": [{"query": "{ viewer }"}] * 101},
    "websocket": {
        "params": {"query": "{ viewer }"},
        "headers": {"Connection": "Upgrade", "Upgrade": "websocket"},
    },
}


@pytest.mark.parametrize("form", UNREADABLE)
def test_what_cannot_be_read_is_refused_where_a_rule_depends_on_it(server, form):
    assert refusal(server, UNREADABLE[form])["code"] == "uninspectable_body"
    assert refusal(server, UNREADABLE[form], "/open/api")["code"] == "uninspectable_body"


def test_a_body_is_not_read_where_no_rule_depends_on_it(server):
    assert send(server, UNREADABLE["body too large"], "/open/other").status_code == 200


def test_a_denied_field_is_denied_under_an_alias_and_a_final_slash(server):
    assert refusal(server, post("{ viewer: salaries }"))["code"] == "denied_by_rule"
    assert refusal(server, post(DELETE), "/open/API/")["code"] == "denied_by_rule"


@pytest.mark.parametrize("path", ["/graphql", "/open/graphql", "/open/api", "/open/v2"])
def test_the_teams_rego_reads_the_fields(server, path):
    said = refusal(server, post("{ viewer trail: audit }"), path)
    assert (said["code"], said["reason"]) == ("denied_by_org", "the audit trail is for people")
