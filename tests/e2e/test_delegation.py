"""A lead and the reviewer that it delegates to, on services where reads and writes share a URL."""

import json
import shlex
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.git import GitServer
from tests.support.graphql import GraphqlServer
from tests.support.inside import Inside, sibling
from tests.support.mcp import mcp_server
from tests.support.programs import program, wait_until
from tests.support.serve import Project
from tests.support.stage import LOOPBACK, TOKEN
from tests.support.upstream import Upstream, chunked_head, reply
from tests.support.wire import chunk

pytestmark = pytest.mark.slow

REVIEWER = "--agent reviewer --grant reviewer.json --read-only"
MCP_CLIENT = """
import asyncio, sys
from mcp import Client, MCPError

async def main():
    async with Client(sys.argv[1]) as client:
        print([tool.name for tool in (await client.list_tools()).tools])
        for tool in ("search", "delete_repo"):
            try:
                print((await client.call_tool(tool)).content[0].text)
            except MCPError as error:
                print(error.data["code"])

asyncio.run(main())
"""


def rule(host, **keys):
    return {"host": host, "addresses": LOOPBACK, **keys}


def project_of(folder, ca, lead, secrets=None):
    hosts = {each["host"].partition(":")[0]: "127.0.0.1" for each in lead["allow"]}
    config = {
        "secrets": secrets or {},
        "agents": {"lead": lead},
        "upstream": {"ca_file": ca.file, "hosts": hosts},
    }
    return Project(folder, config, env={"REAL_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def team(tmp_path_factory, ca):
    program("curl")
    folder, tools_run = tmp_path_factory.mktemp("team"), []
    with ExitStack() as stack:
        forge = GitServer(folder / "forge", ca.server_context("git.test"), TOKEN)
        stack.enter_context(forge).create("acme/app", {"README.md": "hello"})
        graph = stack.enter_context(GraphqlServer(ca.server_context("graph.test")))
        git, api = f"git.test:{forge.port}", f"graph.test:{graph.port}"
        tools = mcp_server(ca.server_context("mcp.test"), tools_run)
        mcp = f"mcp.test:{stack.enter_context(tools)}"

        def rights(push, operations, tools):
            allow = [
                rule(git, git={"repos": ["acme/app"], "push": push}),
                rule(api, paths=["/graphql"], graphql={"operations": operations}),
                rule(mcp, paths=["/mcp"], mcp={"tools": tools}),
            ]
            return {"allow": allow, "secrets": ["forge"]}

        secret = {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": [git, api], "git": True}
        lead = rights(["refs/heads/agent/**"], ["query", "mutation"], ["search", "delete_repo"])
        project = project_of(folder, ca, lead, {"forge": secret})
        (project.work / "reviewer.json").write_text(json.dumps(rights([], ["query"], ["search"])))
        yield SimpleNamespace(
            lead=stack.enter_context(Inside(project, "--agent", "lead")),
            project=project,
            forge=forge,
            graph=graph,
            tools_run=tools_run,
            repo=f"https://{git}/acme/app",
            graphql=f"https://{api}/graphql",
            mcp=f"https://{mcp}/mcp",
        )


def push(team, branch):
    return f"""
        cd $(mktemp -d); git clone -q {team.repo} .; cat README.md; echo
        git -c user.name=A -c user.email=a@git.test commit -q --allow-empty -m Change
        git push origin HEAD:refs/heads/{branch}
    """


def graphql(team, document, token="$TOKEN"):
    body = shlex.quote(json.dumps({"query": document}))
    headers = f'-H "Content-Type: application/json" -H "Authorization: Bearer {token}"'
    return f"curl -sS -m 30 {headers} -d {body} {team.graphql}"


def test_the_lead_pushes_to_its_own_branch_and_not_to_main(team):
    main = team.forge.refs("acme/app")["refs/heads/main"]
    team.lead.says(push(team, "agent/x"))
    assert "remote rejected" in team.lead.fails(push(team, "main"))
    refs = team.forge.refs("acme/app")
    assert refs["refs/heads/main"] == main != refs["refs/heads/agent/x"]


def test_the_reviewer_clones_and_cannot_push(team):
    output = team.lead.fails(sibling(REVIEWER, push(team, "agent/review")))
    assert output.startswith("hello")
    assert "not_allowed" in output
    assert "refs/heads/agent/review" not in team.forge.refs("acme/app")
    assert team.project.row(agent="lead/reviewer", decision="allow", secrets=("forge",))


def test_git_in_the_leads_sandbox_is_attributed_to_its_sub_agent(team):
    order = json.loads((team.project.work / "reviewer.json").read_text()) | {"name": "helper"}
    output = team.lead.fails(f"""
        eval "$(curl -fsS 'http://exeat.internal/delegates?format=sh' -d '{json.dumps(order)}')"
        {push(team, "agent/helper")}
    """)
    assert output.startswith("hello")
    assert "refs/heads/agent/helper" not in team.forge.refs("acme/app")
    assert team.project.row(agent="lead/helper", decision="deny").code == "not_allowed"


def test_the_reviewer_queries_and_cannot_mutate(team):
    team.graph.ran.clear()
    query, mutation = graphql(team, "{ viewer }"), graphql(team, "mutation { deleteRepo }")
    assert "not_allowed" in team.lead.says(sibling(REVIEWER, f"{query}; {mutation}"))
    assert team.graph.ran == ["viewer"]
    assert team.graph.requests[-1]["Authorization"] == f"Bearer {TOKEN}"

    team.lead.says(mutation)
    assert team.graph.ran == ["viewer", "deleteRepo"]


def test_the_reviewer_sees_and_calls_only_its_own_tools(team):
    client = shlex.join([sys.executable, "-c", MCP_CLIENT, team.mcp])
    lines = team.lead.says(f"exeat run {REVIEWER} -- {client}").splitlines()
    assert lines[:3] == ["['search']", "search ran", "not_allowed"]
    assert team.tools_run == ["search"]


def test_the_reviewer_has_neither_the_leads_listener_nor_its_placeholder(team):
    leads, before = team.lead.says("echo $TOKEN"), len(team.graph.requests)
    look = "cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep TOKEN="
    seen = team.lead.says(sibling(REVIEWER, look))
    assert "TOKEN=ghp_" in seen
    assert leads not in seen

    # Even when it is handed the placeholder, and asks at the address that the lead uses.
    proxy = team.lead.says("echo $HTTPS_PROXY")
    stolen = f"{graphql(team, '{ viewer }', leads)} --proxy {proxy}"
    assert "foreign_credential" in team.lead.says(sibling(REVIEWER, stolen))
    assert len(team.graph.requests) == before
    assert team.project.row(code="foreign_credential").agent == "lead/reviewer"


def test_revoking_the_lead_ends_the_reviewers_open_stream(tmp_path, ca):
    def endless(_request, wire):
        wire.send(chunked_head())
        while True:
            wire.send(chunk(b"tick\n"))
            time.sleep(0.05)

    with Upstream(ca.server_context("events.test")) as events:
        events.answer, host = endless, f"events.test:{events.port}"
        project = project_of(tmp_path, ca, {"allow": [rule(host)]})
        follow = f"curl -sN -m 120 https://{host}/ >ticks || echo $? >ended"
        with Inside(project, "--agent", "lead") as lead:
            lead.says(f"{sibling('--agent reviewer --allow inherit', follow)} >/dev/null 2>&1 &")
            ticks, ended = project.work / "ticks", project.work / "ended"
            wait_until(lambda: ticks.exists() and ticks.read_text(), "the stream")

            assert project.exeat("revoke", "--agent", "lead").returncode == 0

            wait_until(ended.exists, "the reviewer's curl to fail")
            assert project.row(agent="lead/reviewer", host="events.test").code == "chain_revoked"
            assert "revoked" in lead.fails("exeat run --agent again --allow inherit -- true")


def test_fifty_sub_agents_at_once_never_overdraw_the_lead(tmp_path, ca):
    limit, size, everyone = 2_000_000, 20_000, threading.Barrier(50)

    def answer(request, _wire):
        if request.target == "/1":
            everyone.wait(120)  # all fifty have a request open at this moment
        return reply(b"x" * size)

    with Upstream() as files:
        files.answer, host = answer, f"files.test:{files.port}"
        project = project_of(tmp_path, ca, {"allow": [rule(host)], "budget": {"bytes": limit}})
        with Inside(project, "--agent", "lead") as lead:
            lead.says(f"""
                for n in $(seq 50); do (
                    eval "$(curl -fsS 'http://exeat.internal/delegates?format=sh' \
                        -d '{{"name": "w'$n'", "allow": "inherit", "budget": {{"bytes": "1MB"}}}}')"
                    curl -fs -m 120 'http://{host}/[1-5]' >got-$n || true
                ) & done; wait
            """)

    rows = project.rows(host="files.test")
    moved = sum(row.bytes_sent + row.bytes_received for row in rows)
    received = sum(path.stat().st_size for path in project.work.glob("got-*"))
    accounts = map(json.loads, project.exeat("budget", "--format", "jsonl").stdout.splitlines())
    used = {account["agent"]: account["bytes_used"] for account in accounts}
    assert len({row.agent for row in rows if row.decision == "allow"}) == 50
    assert "budget_spent" in {row.code for row in rows}
    assert limit / 2 < received < moved == used.pop("lead") == sum(used.values()) <= limit
