"""Whichever way a server reads a path or a method, that reading was judged."""

import pytest

READ_AS_PRIVATE = {
    "plain": ["/private", "/private/", "/private/x", "/private/x?next=/open", "/keys.json?"],
    "case": ["/PRIVATE/x", "/Keys.JSON"],
    "dots": ["/open/../private/x", "/./private/x", "/../private/x", "/private/../open"],
    "escapes": ["/%70rivate/x", "/open/%2e%2e/private/x", "/open/.%2E/private/x", "/keys%2ejson"],
    "escaped-slashes": ["/private%2fx", "/open%2F..%2Fprivate/x", "/%2fprivate/x"],
    "escaped-twice": ["/%2570rivate/x", "/open/%252e%252e/private/x", "/private%252Fx"],
    "backslashes": ["/private\\x", "/open\\..\\private\\x", "/private%5cx"],
    "parameters": ["/private;a=b/x", "/open/..;/private/x", "/;/private/x", "/keys.json;.css"],
    "doubled-slashes": ["//private/x", "///private//x", "/open//../../private/x"],
    "endings": ["/keys.json/", "/keys.json.", "/keys.json%20", "/keys.json%3f", "/keys.json%23"],
}


@pytest.mark.parametrize("paths", READ_AS_PRIVATE.values(), ids=READ_AS_PRIVATE)
def test_a_deny_rule_holds_for_every_reading_of_a_path(gate, world, paths):
    client = gate.open(world.api)

    assert {path: gate.refusal(client.get(path)) for path in paths} == dict.fromkeys(
        paths, "denied_by_rule"
    )
    assert not world.dialled


def test_an_allow_rule_needs_all_the_readings_of_a_path(gate, world):
    client = gate.open(world.narrow)
    for path in (
        *("/public/../admin", "/public/%2e%2e/admin", "/public/..%2fadmin", "/public/..;/admin"),
        *("/public/..\\admin", "/public/%252e%252e/admin", "/admin/../public/x", "/public//../x"),
        *("/users/a%2fb/profile", "/users/../profile", "/users/a%3f/profile"),
    ):
        assert gate.refusal(client.get(path)) == "ambiguous_path", path
    for path in ("/publicity", "/PUBLIC/x", "/users/a/b/profile", "/admin?/public/x"):
        assert gate.refusal(client.get(path)) == "not_allowed", path
    assert not world.dialled


def test_a_path_that_no_server_should_be_sent_is_refused(gate, world):
    for path in (
        *("/keys.json%00.css", "/%c0%ae%c0%ae/private/x", "/%u002e%u002e/private/x"),
        *("/keys.json#x", "/open?a#b", "/open\t/x", "/open /x", "/keys.json\0"),
    ):
        try:
            assert gate.get(world.api, path).status == 400, path
        except EOFError:
            assert gate.door.http2, path  # RFC 9113 section 8.1.1: a stream error
    assert not world.dialled


def test_the_path_judged_is_the_path_sent(gate, world, api):
    paths = [
        *("/public/@scope%2fpackage", "/public/@scope%2Fpackage/-/package-1.0.0.tgz"),
        *(
            "/public/a//b",
            "/public/a/../b",
            "/public/%7Euser",
            "/public/caf%C3%A9",
            "/public/a;v=1",
        ),
        *("/public/100%25", "/public/x?", "/public/x?a=%2f..%2F&b=c+d&b=&e", "/public/x?u=//a/../"),
    ]
    client = gate.open(world.narrow)

    assert [client.get(path).status for path in paths] == [200] * len(paths)
    assert [sent.target for sent in api.requests] == paths
    assert [row.path for row in gate.rows(len(paths))] == [path.partition("?")[0] for path in paths]


OVERRIDES = [
    "X-HTTP-Method-Override",
    "X-HTTP-Method",
    "X-Method-Override",
    "x_http_method_override",
]


def test_a_header_that_overrides_the_method_meets_the_deny_rules(gate, world):
    client = gate.open(world.api)
    for name in OVERRIDES:
        for method in ("DELETE", "delete"):
            answer = client.request("POST", "/x", {name: method}, b"")
            assert gate.refusal(answer) == "denied_by_rule", name
    for query in ("_method=DELETE", "a=1&%5Fmethod=delete"):
        assert gate.refusal(client.request("POST", f"/x?{query}", body=b"")) == "denied_by_rule"
    assert not world.dialled


def test_a_header_that_overrides_the_method_needs_both_methods_allowed(gate, world, api):
    client = gate.open(world.narrow)
    for method, path, override in (("POST", "/public/notes", "PUT"), ("POST", "/public/x", "GET")):
        answer = client.request(method, path, {OVERRIDES[0]: override}, b"")
        assert gate.refusal(answer) == "not_allowed"
    assert not world.dialled

    assert client.request("POST", "/public/notes", {OVERRIDES[0]: "GET"}, b"").status == 200
    assert api.requests[0][OVERRIDES[0]] == "GET"


@pytest.mark.parametrize(
    "headers",
    [[(OVERRIDES[0], "GET"), (OVERRIDES[0], "DELETE")], [(OVERRIDES[0], "GET, DELETE")]],
    ids=["twice", "listed"],
)
def test_an_override_with_two_values_is_refused(gate, world, headers):
    assert gate.refusal(gate.request(world.api, "POST", "/x", headers, b"")) == "malformed_request"
    assert not world.dialled


@pytest.mark.parametrize("name", ["X-Original-URL", "X-Rewrite-URL"])
def test_a_header_that_overrides_the_path_is_judged_too(gate, world, name):
    assert gate.refusal(gate.get(world.api, "/open", {name: "/private/x"})) == "denied_by_rule"
    assert not world.dialled


def test_a_method_in_lower_case_does_not_slip_past_a_deny_rule(gate, world):
    assert gate.refusal(gate.request(world.api, "delete")) in (
        "malformed_request",
        "denied_by_rule",
    )
    assert not world.dialled
