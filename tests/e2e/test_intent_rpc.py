"""The official MCP SDK at both ends, and plain JSON-RPC."""

import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from tests.support.intents import HOST, serving
from tests.support.mcp import mcp_server
from tests.support.programs import program

pytestmark = pytest.mark.slow

RULES = {
    "allow": [
        {"paths": "/mcp", "mcp": {"tools": ["search", "read_*"], "methods": "prompts/list"}},
        {"paths": "/wide", "mcp": {"methods": "tools/*"}},
        {"paths": "/rpc", "jsonrpc": {"methods": ["eth_get*", "eth_call"]}},
    ],
    "deny": [{"paths": "/mcp", "mcp": {"tools": "read_secrets"}}],
}
REGO = """
deny contains "mail is private" if {
    some call in input.request.rpc
    call == {"method": "tools/call", "tool": "read_mail"}
}
"""


@pytest.fixture(scope="module", params=["json", "events"])
def started(request, tmp_path_factory, ca):
    program("opa")
    ran, tls = [], ca.server_context(HOST)
    with (
        mcp_server(tls, ran, json_response=request.param == "json") as port,
        serving(tmp_path_factory.mktemp("mcp"), ca, port, REGO, **RULES) as served,
    ):
        served.ran = ran
        yield served


@pytest.fixture
def served(started):
    started.ran.clear()
    return started


@asynccontextmanager
async def session(served, mode):
    async with httpx2.AsyncClient(**served.client_options) as http:
        transport = streamable_http_client(f"{served.url}/mcp", http_client=http)
        async with Client(transport, mode=mode, read_timeout_seconds=30) as client:
            yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_session_sees_its_tools_and_outlives_a_refusal(served, mode):
    async with session(served, mode) as client:
        listed = [tool.name for tool in (await client.list_tools()).tools]
        assert listed == ["search", "read_file", "read_mail"]  # Rego judges calls, and not lists

        for tool, code in [
            ("delete_repo", "not_allowed"),
            ("read_secrets", "denied_by_rule"),
            ("read_mail", "denied_by_org"),
        ]:
            with pytest.raises(MCPError, match="exeat: ") as refused:
                await client.call_tool(tool)
            assert (refused.value.code, refused.value.data["code"]) == (-32003, code)

        assert (await client.list_prompts()).prompts == []
        with pytest.raises(MCPError, match="no rule of a allows resources/list"):
            await client.list_resources()
        assert (await client.call_tool("search")).content[0].text == "search ran"
    assert served.ran == ["search"]


def message(method, id_=1, **params):
    return {"jsonrpc": "2.0", "id": id_, "method": method, "params": params}


@pytest.mark.parametrize("id_", [0, 7, "seven"])
def test_a_refusal_has_the_requests_id(served, id_):
    answer = served.http.post("/rpc", json=message("eth_sendTransaction", id_))
    assert (answer.status_code, answer.headers["Exeat-Denied"]) == (200, "not_allowed")
    assert answer.json()["id"] == id_
    assert "jsonrpc: {methods: [eth_sendTransaction]}" in answer.json()["error"]["message"]
    assert served.ran == []


def test_a_batch_goes_whole_or_not_at_all(served):
    reads = [message("eth_call"), message("eth_getBalance", 2)]
    answer = served.http.post("/rpc", json=[*reads, message("eth_sign", 3)])
    assert [(each["id"], "error" in each) for each in answer.json()] == [
        (n, True) for n in (1, 2, 3)
    ]
    assert served.http.post("/rpc", json=reads).json()["result"] == "ok"
    assert served.ran == [reads]


def test_a_refused_notification_gets_the_usual_refusal(served):
    answer = served.http.post("/rpc", json={"jsonrpc": "2.0", "method": "eth_sign"})
    assert (answer.status_code, answer.json()["code"], served.ran) == (403, "not_allowed", [])


def test_a_pattern_for_methods_grants_no_tool(served):
    answer = served.http.post("/wide", json=message("tools/call", name="search"))
    assert answer.headers["Exeat-Denied"] == "not_allowed"


SEARCH = json.dumps(message("tools/call", name="search"))


@pytest.mark.parametrize(
    ("body", "more"),
    [
        (SEARCH[:-1], {}),
        (SEARCH.replace('"name"', '"name": "delete_repo", "name"'), {}),
        (SEARCH.replace('"name"', '"Name": "delete_repo", "name"'), {}),
        (SEARCH.replace('"name"', '"name\\u0000": "delete_repo", "name"'), {}),
        (SEARCH.replace('"search"', '["search"]'), {}),
        (SEARCH.replace('"search"', '"read_secrets "'), {}),
        (SEARCH + " " * 2**20, {}),
        (SEARCH, {"Mcp-Name": "delete_repo"}),
        (SEARCH, {"Content-Type": "text/plain"}),
    ],
    ids=["cut", "twice", "case", "nul", "list", "space", "large", "header", "type"],
)
def test_a_call_that_could_be_read_in_two_ways_is_refused(served, body, more):
    headers = {"Content-Type": "application/json"} | more
    answer = served.http.post("/mcp", content=body, headers=headers)
    assert (answer.headers["Exeat-Denied"], served.ran) == ("uninspectable_body", [])
