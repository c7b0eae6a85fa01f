"""The tools. Each docstring is what the model is told, and each result has a bounded size."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

from exeat import __version__
from exeat.sandboxes.mcp.holding import Holding
from exeat.service.errors import Conflict
from policies.errors import ExeatError
from policies.model import NAME_PATTERN

MAX_LISTED = 500
MAX_WRITTEN = 8 * 2**20  # characters

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Which = Annotated[Name | None, Field(description="Leave it out for the default sandbox.")]
Place = Annotated[str, Field(max_length=4096, description="Relative to /workspace.")]

_INSTRUCTIONS = """\
Runs commands in Linux sandboxes, as the agent {agent}. Files in /workspace last between calls.
The network is closed but for what that agent is allowed, and a refused request says why. Tokens in
the environment are placeholders: use them as if they were real.
"""


class Ran(BaseModel):
    exit_code: int
    stdout: str
    stderr: str
    stopped: str | None = Field(description="Why it was ended from outside, such as timeout.")
    truncated: bool = Field(description="The middle of the output was left out.")


class Part(BaseModel):
    text: str
    next_offset: int | None = Field(description="Where to read on, if there is more.")


class Entry(BaseModel):
    name: str
    kind: str
    size: int


class Folder(BaseModel):
    entries: list[Entry]
    left_out: int


class Described(BaseModel):
    name: str
    state: str
    snapshots: list[str]


class Tools:
    def __init__(self, holding: Holding) -> None:
        self._holding, self._terms = holding, holding.terms
        self._waiting = 0

    async def run_command(
        self,
        command: Annotated[str, Field(description="A script for /bin/sh.")],
        sandbox: Which = None,
        cwd: Place | None = None,
        timeout: Annotated[float, Field(gt=0, le=3600, description="Seconds.")] = 120,
    ) -> Ran:
        """Run a shell command to its end. It has no input, and wakes a hibernated sandbox."""
        box, terms = await self._holding.find(sandbox), self._terms
        self._waiting += terms.approval
        try:
            result = await box.exec(
                command,
                cwd=cwd,
                timeout=timeout,
                approval=terms.approval,
                max_output=terms.max_output,
            )
        finally:
            self._waiting -= terms.approval
        return Ran.model_validate(result, from_attributes=True)

    async def read_file(
        self, path: Place, sandbox: Which = None, offset: Annotated[int, Field(ge=0)] = 0
    ) -> Part:
        """Read a text file, from a byte offset. A long one comes in parts."""
        box, limit = await self._holding.find(sandbox), self._terms.max_output
        data = await box.read_bytes(path, offset=offset, limit=limit + 1)
        end = min(limit, len(data))
        while max(1, limit - 3) < end < len(data) and data[end] & 0xC0 == 0x80:
            end -= 1  # back to the start of a character
        more = offset + end if end < len(data) else None
        return Part(text=data[:end].decode(errors="replace"), next_offset=more)

    async def write_file(
        self,
        path: Place,
        content: Annotated[str, Field(max_length=MAX_WRITTEN)],
        sandbox: Which = None,
        executable: bool = False,
    ) -> str:
        """Write a text file, in place of any that is there. Folders on the way are made."""
        box = await self._holding.find(sandbox)
        self._require_still()
        await box.write(path, content, mode=0o755 if executable else 0o644)
        return "written"

    async def list_files(self, path: Place = "", sandbox: Which = None) -> Folder:
        """List a folder."""
        found = await (await self._holding.find(sandbox)).list_files(path)
        entries = [Entry.model_validate(each, from_attributes=True) for each in found[:MAX_LISTED]]
        return Folder(entries=entries, left_out=len(found) - len(entries))

    async def list_sandboxes(self) -> list[Described]:
        """List your sandboxes and their snapshots."""
        return [
            Described(name=name, state=info.state, snapshots=[each.name for each in info.snapshots])
            for name, info in (await self._holding.describe()).items()
        ]

    async def create_sandbox(self, name: Name) -> str:
        """Make another sandbox. The default one needs no making."""
        await self._holding.make(name)
        return "created"

    async def fork_sandbox(self, name: Name, sandbox: Which = None) -> str:
        """Make the sandbox `name` with a copy of another's files. They share one budget."""
        await self._holding.make(name, await self._holding.find(sandbox))
        return "forked"

    async def snapshot_sandbox(self, name: Name, sandbox: Which = None) -> str:
        """Save a sandbox's files as the snapshot `name`."""
        await (await self._holding.find(sandbox)).snapshot(name)
        return "saved"

    async def restore_sandbox(self, snapshot: Name, sandbox: Which = None) -> str:
        """Go back to a snapshot. Every process ends, and later changes are lost."""
        box = await self._holding.find(sandbox)
        self._require_still()
        await box.restore(snapshot)
        return "restored"

    async def hibernate_sandbox(self, sandbox: Which = None) -> str:
        """Stop a sandbox's processes and keep its files. The next command wakes it."""
        await (await self._holding.find(sandbox)).hibernate()
        return "hibernated"

    async def remove_sandbox(self, sandbox: Name) -> str:
        """Delete a sandbox that you made, with its files and snapshots."""
        await self._holding.remove(sandbox)
        return "removed"

    def _require_still(self) -> None:
        """Or the script that an approver has read could be swapped before it runs."""
        if self._waiting:
            raise Conflict("no file changes while a command waits or runs", "try again after it")


def server_for(holding: Holding) -> MCPServer[None]:
    instructions = _INSTRUCTIONS.format(agent=holding.terms.agent)
    instructions += "Each command waits for a person's approval.\n" * holding.terms.approval
    server = MCPServer[None](
        "exeat", instructions=instructions, version=__version__, log_level="WARNING"
    )
    tools = Tools(holding)
    for name in (name for name in vars(Tools) if not name.startswith("_")):
        hints = ToolAnnotations(
            read_only_hint=name.startswith(("list", "read")),
            destructive_hint=name.startswith(("run", "write", "restore", "hibernate", "remove")),
            open_world_hint=name == "run_command",
        )
        server.add_tool(_explained(getattr(tools, name)), annotations=hints)
    return server


def _explained(tool: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            return await tool(**arguments)
        except ExeatError as error:
            raise ToolError(str(error)) from None

    return call
