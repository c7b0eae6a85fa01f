"""`exeat mcp`, driven by the official SDK's client."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import pytest
from mcp import Client, StdioServerParameters

import exeat
from tests.support.lasting import until
from tests.support.programs import wait_until

pytestmark = pytest.mark.slow


class Model:
    def __init__(self, client):
        self.client = client

    async def use(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.structured_content.get("result", result.structured_content)

    async def refused(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def out(self, command, **arguments):
        return (await self.use("run_command", command=command, **arguments))["stdout"]


@asynccontextmanager
async def model_of(project, *options):
    program, *words = project.command("mcp", "--agent", "reviewer", *options)
    server = StdioServerParameters(command=program, args=words, env=project.env)
    async with Client(server, read_timeout_seconds=120) as client:
        yield Model(client)


async def test_a_model_works_as_its_agent_in_its_own_sandboxes(project, box):
    async with model_of(project, "--max-output", "100B", "--max-sandboxes", "2") as model:
        tools = (await model.client.list_tools()).tools
        asked = {name for tool in tools for name in tool.input_schema["properties"]}
        assert len(tools) == 11 and asked.isdisjoint({"agent", "task", "profile", "approval"})
        assert await model.out(f"{project.curl}; {project.curl} -d x") == "200403"

        await model.use("write_file", path="a/text", content="x" + "é" * 60)
        first = await model.use("read_file", path="a/text")
        rest = await model.use("read_file", path="a/text", offset=first["next_offset"])
        assert (first["text"] + rest["text"], rest["next_offset"]) == ("x" + "é" * 60, None)
        flood = await model.use("run_command", command="seq 100000")
        assert flood["truncated"] and len(flood["stdout"]) < 150
        late = await model.use("run_command", command="sleep 600", timeout=0.2)
        assert late["stopped"] == "timeout"

        await model.use("snapshot_sandbox", name="good")
        await model.use("fork_sandbox", name="copy")
        await model.out("rm -r a")
        await model.use("restore_sandbox", snapshot="good")
        await model.use("hibernate_sandbox", sandbox="copy")
        assert await model.use("list_sandboxes") == [
            {"name": "default", "state": "running", "snapshots": ["good"]},
            {"name": "copy", "state": "hibernated", "snapshots": []},
        ]
        assert (await model.use("list_files", path="a"))["entries"][0]["name"] == "text"
        assert await model.out(f"ls a; {project.curl} -d x", sandbox="copy") == "text\n403"
        assert "may make 2" in await model.refused("create_sandbox", name="third")
        await model.use("remove_sandbox", sandbox="copy")
        await model.use("create_sandbox", name="third")

        assert "outside the workspace" in await model.refused("read_file", path="/etc/passwd")
        assert "no sandbox" in await model.refused("run_command", command="true", sandbox=box.id)
        assert "no sandbox" in await model.refused("remove_sandbox", sandbox=box.id)
    assert project.names() == [box.name]


async def test_a_given_sandbox_stays_and_a_key_keeps_the_others(project):
    given = project.sandbox("given")
    async with model_of(project, "--sandbox", "given", "--key", "chat") as model:
        await model.out("echo here > mark")
        await model.use("fork_sandbox", name="mine")
        assert "stays" in await model.refused("remove_sandbox", sandbox="given")
        given.attach("lead")
        assert "lead is attached" in await model.refused("run_command", command="true")
        assert "lead is attached" in await model.refused("write_file", path="x", content="")
        given.detach("lead")
        given.detach("reviewer")
        assert "has been detached" in await model.refused("fork_sandbox", name="back")
        assert "has been detached" in await model.refused("read_file", path="mark")
    assert given.read_text("mark") == "here\n"
    given.remove()
    async with model_of(project, "--key", "chat") as model:
        assert await model.out("cat mark", sandbox="mine") == "here\n"
        await model.use("remove_sandbox", sandbox="mine")


async def test_a_command_waits_for_a_person(project):
    async def waiting():
        lines = project.out("approvals", "--format", "jsonl")
        return lines and json.loads(lines)

    before = len(project.acts("exec_approval"))
    async with model_of(project, "--approval") as model:
        asking = asyncio.create_task(model.refused("run_command", command="touch denied"))
        case = await until(waiting, "the petition")
        assert case["agent"] == "lead/reviewer"
        assert "| /bin/sh -c 'touch denied'" in project.out("approvals show", case["id"])
        assert "no file changes" in await model.refused("write_file", path="x", content="")
        assert "no file changes" in await model.refused("restore_sandbox", snapshot="x")
        project.out("approvals deny", case["id"], "--reason", "not that")
        assert "not that" in await asking

        asking = asyncio.create_task(model.out("ls; echo ran"))
        project.out("approvals approve", (await until(waiting, "the petition"))["id"])
        assert await asking == "ran\n"
    outcomes = [each["outcome"] for each in project.acts("exec_approval")[before:]]
    assert outcomes == ["approval_denied", "approved"]


def test_a_yes_is_for_what_was_shown_and_the_agents_that_were_there(project, box):
    def waiting():
        return project.out("approvals", "--format", "jsonl")

    with ThreadPoolExecutor() as threads:
        options = {"agent": "lead", "env": {"B": "c d"}, "cwd": "..", "approval": True}
        running = threads.submit(box.exec, ["A=/b", "ls"], **options)
        case = json.loads(wait_until(waiting, "the petition"))["id"]
        shown = project.out("approvals show", case)
        box.attach("reviewer")
        project.out("approvals approve", case)
        with pytest.raises(exeat.Conflict, match="agents changed"):
            running.result(60)
    assert "| cd /\n" in shown and "| B='c d' 'A=/b' ls" in shown


def test_silence_denies_and_so_does_a_command_too_long_to_show(project, box, request):
    request.addfinalizer(partial(project.write, project.config))
    project.write(project.config | {"approvals": {"timeout": "1s"}})
    with pytest.raises(exeat.Refusal, match="nobody approved"):
        box.exec("touch ran", approval=True)
    with pytest.raises(exeat.ExeatError, match="shown all of a command"):
        box.exec(["sh"], input="#" * 70_000 + "\ntouch ran", approval=True)
    assert box.list_files() == []


def test_a_wrong_agent_is_told_at_the_start(project):
    done = project.exeat("mcp", "--agent", "reveiwer")
    assert (done.returncode, "did you mean reviewer" in done.stderr) == (2, True)
