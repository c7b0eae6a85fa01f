"""Every route that there is, with every caller that it is not for."""

import re

import pytest
from openapi_spec_validator import validate

from broker.minting import mint
from exeat.config.access import Role
from exeat.service.routing import Audience
from exeat.service.serving import route_table
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider

ROUTES = route_table("broker")
GUARDED = [route for route in ROUTES if Audience.ANYONE not in route.to]
OPEN = {"/healthz", "/readyz", "/metrics", "/openapi.json", "/v1/sign-in", "/v1/keys/issuer"}


def name(route):
    return f"{route.method} {route.path}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Provider() as provider:
        config = TWO_TEAMS | {"service": {"oidc": provider.config}}
        with InProcess(tmp_path_factory.mktemp("fleet"), config, tls=False) as fleet:
            fleet.stranger = provider.token()
            yield fleet


def refusal(fleet, route, token):
    path = re.sub(r"\{[^/]*\}", "1", route.path)
    reply = fleet.ask(route.method, path, token, None if route.method == "GET" else {})
    if route.page and reply.status in (302, 303):
        return 401 if reply.headers["Location"].startswith("/sign") else reply.status
    if not route.page and reply.status == 403:  # and not from the handler, for the made-up request
        assert f"may not {name(route)}" in reply.json["reason"]
    return reply.status


@pytest.mark.parametrize("route", GUARDED, ids=name)
def test_a_route_refuses_all_whom_it_does_not_name(fleet, route):
    assert refusal(fleet, route, None) == 401
    wrong = {role: fleet.token(role) for role in Role if role not in (*route.to, Role.ADMIN)}
    wrong["a person with no role"] = fleet.stranger
    if Audience.SIDECAR not in route.to:
        wrong["a sidecar"] = fleet.enrolment("any-host")
    if not set(route.to) & set(Role):
        wrong["an admin"] = fleet.admin
    answers = {who: refusal(fleet, route, token) for who, token in wrong.items()}
    assert answers == dict.fromkeys(wrong, 403)


def test_what_is_open_to_anyone_is_this_short_list():
    open_to_all = {route.path for route in ROUTES if route not in GUARDED and not route.page}
    assert open_to_all == OPEN


def test_no_two_routes_share_a_place():
    for face in ("broker", "console"):
        places = [re.sub(r"\{\w+", "{", name(route)) for route in route_table(face)]
        assert len(places) == len(set(places))


def test_a_console_has_nothing_for_sidecars_or_tokens():
    paths = [route.path for route in route_table("console")]
    assert "/v1/accounts" in paths
    assert [path for path in paths if path.startswith(("/v1/sidecar", "/v1/tokens"))] == []


def test_a_local_console_answers_to_no_other_name(tmp_path):
    with InProcess(tmp_path, TWO_TEAMS, face="console") as console:
        names = ("its-own.localhost:9", "127.0.0.1", "rebound.test", "localhost.rebound.test")
        replies = [console.ask("GET", "/healthz", headers={"Host": each}) for each in names]
    assert [reply.status for reply in replies] == [200, 200, 403, 403]


def test_what_a_sandbox_holds_is_no_credential(fleet):
    config = fleet.service.config
    link = mint(fleet.service.home, config.project, config.agents, "web").tokens[0]
    password = fleet.client().post("/v1/credentials", dict, {"agent": "tests"})["password"]
    for held in (link, password, "exeat_" + "0" * 48 + "_any-host", "ghp_" + "a" * 36):
        assert fleet.ask("GET", "/v1/me", held).status == 401


def test_the_document_is_valid_and_describes_every_route(fleet):
    document = fleet.ask("GET", "/openapi.json").json
    validate(document)
    operations = [each for methods in document["paths"].values() for each in methods.values()]
    assert len(operations) == len([route for route in ROUTES if not route.page])
    assert [each["operationId"] for each in operations if not each["summary"]] == []
    push = document["paths"]["/v1/policy/revisions"]["post"]
    assert push["x-exeat-roles"] == ["author"]
    assert {each["name"] for each in push["parameters"]} == {"team", "message"}
