"""Holds a command until a person approves it, in the same queue as held requests."""

import hashlib
import posixpath
import shlex

from broker.interface import Context, Declined, Petition
from exeat.sandboxes.api.bodies import Command
from exeat.sandboxes.api.keeper import Keeper
from exeat.sandboxes.terms import WORKSPACE, SandboxInfo
from exeat.service.errors import BadRequest, Conflict
from exeat.service.principal import Principal
from policies.errors import Refusal
from sidecar.caller import Caller
from sidecar.gate.holding import MAX_SHOWN

_SUMMARY = 120  # characters of the command


async def await_approval(
    keeper: Keeper, who: Principal, info: SandboxInfo, command: Command
) -> None:
    """Anything but a recorded yes raises."""
    seats = [each for each in info.agents if command.agent in (None, each.agent)]
    if len(seats) != 1:
        raise Conflict("a command is approved for one attached agent", "attach it, and name it")
    station, words, shown = keeper.station, _joined(command.argv), _whole(command)
    if len(shown) > MAX_SHOWN:
        raise BadRequest(f"an approver is shown all of a command, so it may have {MAX_SHOWN} bytes")
    await keeper.manager.resume(info.id, by=who.name)  # a broker hears only of a bound chain
    caller = _caller(keeper, info, seats[0].path)
    chain, revision = caller.chain, station.policy.revision
    cut = words if len(words) <= _SUMMARY else f"{words[:_SUMMARY]}… ({len(words):,} characters)"
    petition = Petition(
        context=Context(chain, info.id, caller.launched_by, revision, info.runtime, info.isolation),
        summary=f"run in {info.name}: {cut}",
        method="EXEC",
        url=f"sandbox://{info.name}",
        secrets=tuple(sorted(chain.secrets)),
        asks=(f"{who.name} asked for this command to be approved",),
        body=shown,
        body_is_whole=True,
        likeness=hashlib.sha256(info.id.encode() + shown).hexdigest(),
    )
    record = {"act": "exec_approval", "sandbox": info.id, "name": info.name, "by": who.name}
    record |= {"issuer": chain.issuer, "project": chain.project, "agent": chain.path}
    record |= {"command_sha256": hashlib.sha256(shown).hexdigest()}
    try:
        answer = await station.broker.approval(petition)
    except Refusal as refusal:
        said = {"approval": refusal.answer.id} if isinstance(refusal, Declined) else {}
        station.record("sandbox", record | said | {"outcome": refusal.code.value})
        raise
    said = {"outcome": "approved", "approval": answer.id, "approved_by": answer.by}
    station.record("sandbox", record | said)
    await station.broker.flushed()


def _whole(command: Command) -> bytes:
    """As a shell would be given it. Each word is quoted, so no two commands look alike."""
    settings = ["=".join(map(shlex.quote, pair)) for pair in (command.env or {}).items()]
    folder = shlex.quote(posixpath.normpath(posixpath.join(WORKSPACE, command.cwd or "")))
    text = f"cd {folder}\n{' '.join([*settings, _joined(command.argv)])}\n".encode()
    return text + (b"# with this input:\n" + command.input if command.input else b"")


def _joined(argv: list[str]) -> str:
    """A program such as A=/b must not pass for a setting, which shlex leaves bare."""
    text = shlex.join(argv)
    is_disguised = argv and "=" in argv[0] and not text.startswith("'")
    return f"'{argv[0]}'{text.removeprefix(argv[0])}" if is_disguised else text


def _caller(keeper: Keeper, info: SandboxInfo, path: str) -> Caller:
    for caller in keeper.station.sessions:
        if (caller.sandbox, caller.chain.path) == (info.id, path):
            return caller
    raise Conflict(f"{path} can't act in the sandbox {info.name}", "detach it, and attach it again")
