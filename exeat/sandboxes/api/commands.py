"""The routes that run commands. A command lives as long as the request that started it."""

import asyncio
from base64 import b64encode

import orjson
from aiohttp import web

from exeat.config.access import Role
from exeat.sandboxes.api import access
from exeat.sandboxes.api.approval import await_approval
from exeat.sandboxes.api.bodies import MAX_INPUT, Command, Ending, Signalling, Size
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.api.lifecycle import SANDBOX
from exeat.sandboxes.execution import Execution
from exeat.service.errors import BadRequest, Conflict, NotFound
from exeat.service.principal import Principal
from exeat.service.routing import route

COMMAND = "/v1/commands/{id}"
LINES = "application/jsonl"


@route("POST", f"{SANDBOX}/commands", to=Role.LAUNCHER, produces=LINES, max_body=2 * MAX_INPUT)
async def run(
    service: Keeper, who: Principal, request: web.Request, name: str, body: Command
) -> web.StreamResponse:
    """Run a command, and stream its output. Closing the connection kills it.

    Each line is {"stdout": BASE64} or {"stderr": BASE64}, and the last is {"exit_code": N,
    "stopped": WHY}. The header Location names the command, for its input and signals.
    """
    is_open = body.stdin or body.terminal is not None
    if is_open and (body.approval or body.input is not None):
        raise BadRequest("stdin and a terminal go with neither input nor approval")
    approved = None
    if body.approval:
        approved = await service.find(who, name, access.may_use)
        await await_approval(service, who, approved, body)
    async with service.using(who, approved.id if approved else name) as info:
        if approved and approved.agents != info.agents:  # it could take a newcomer's rights
            raise Conflict("the sandbox's agents changed while the command waited", "ask again")
        execution = await service.manager.exec(
            info.id,
            body.argv,
            by=who.name,
            agent=body.agent,
            cwd=body.cwd,
            env=body.env,
            timeout=body.timeout,
            stdin=body.stdin or bool(body.input),
            terminal=(body.terminal.rows, body.terminal.columns) if body.terminal else None,
        )
        identifier = service.enter(execution, info.id, who)
    feeding = asyncio.create_task(_feed(execution, body.input)) if body.input else None
    try:
        return await _relay(request, identifier, execution)
    finally:
        del service.commands[identifier]
        execution.kill()
        if feeding:
            feeding.cancel()


@route("POST", f"{COMMAND}/input", to=Role.LAUNCHER)
async def write(service: Keeper, who: Principal, id: str, query: Ending, body: bytes) -> None:
    """Add to a command's input. The answer waits while the command does not read."""
    execution = _own(service, who, id)
    await execution.write(body)
    if query.end:
        execution.close_stdin()


@route("POST", f"{COMMAND}/signal", to=Role.LAUNCHER)
async def signal(service: Keeper, who: Principal, id: str, body: Signalling) -> None:
    """Signal a command's process group."""
    _own(service, who, id).signal(body.signal)


@route("POST", f"{COMMAND}/size", to=Role.LAUNCHER)
async def resize(service: Keeper, who: Principal, id: str, body: Size) -> None:
    """Change the size of a command's terminal."""
    _own(service, who, id).resize(body.rows, body.columns)


@route("DELETE", COMMAND, to=Role.LAUNCHER)
async def kill(service: Keeper, who: Principal, id: str) -> None:
    """Kill a command, with every process that it started."""
    _own(service, who, id).kill()


async def _relay(request: web.Request, identifier: str, execution: Execution) -> web.StreamResponse:
    headers = {"Content-Type": LINES, "Location": COMMAND.format(id=identifier)}
    await (reply := web.StreamResponse(headers=headers)).prepare(request)
    async for output in execution:
        await reply.write(b'{"%s":"%s"}\n' % (output.stream.encode(), b64encode(output.data)))
    ended = await execution.wait()
    await reply.write_eof(orjson.dumps({"exit_code": ended.code, "stopped": ended.stopped}) + b"\n")
    return reply


async def _feed(execution: Execution, data: bytes) -> None:
    await execution.write(data)
    execution.close_stdin()


def _own(service: Keeper, who: Principal, identifier: str) -> Execution:
    if (started := service.commands.get(identifier)) is None or started.who.id != who.id:
        raise NotFound("the caller has no such command running")
    return started.execution
