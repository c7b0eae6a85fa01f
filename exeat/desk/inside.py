"""Run a command as a sub-agent, in a sandbox of its own beside this one.

It gets this working folder, an empty home, its own network and its own placeholders. Its rights
are those of a configured child, or those given here, and never more than yours. Its terminal,
signals and exit code are passed on. `curl http://exeat.internal/` shows what you have to give.
"""

import argparse
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from exeat.desk import door
from exeat.runtimes.namespace import DOOR
from exeat.runtimes.streams import RELAYED, Streams, fill_closed_streams
from exeat.terminal import printable, report
from policies.errors import ExeatError

PROGRAM = Path("/etc/exeat-inside/bin/exeat")
MODULES = (
    *("exeat/desk/inside.py", "exeat/desk/door.py", "exeat/terminal.py", "policies/errors.py"),
    *("exeat/runtimes/streams.py", "exeat/runtimes/namespace/__init__.py"),
)
"""All that this program imports beyond the standard library. They are laid into each sandbox."""

_GRANT_OPTIONS = {
    "allow": ("--allow", "RULE", "a host[:port], a rule in { }, or inherit (repeatable)"),
    "deny": ("--deny", "RULE", "a host, or a rule in { } (repeatable)"),
    "capabilities": ("--capability", "NAME", "such as pypi (repeatable)"),
    "secrets": ("--secret", "NAME", "one of your secrets; none unless named (repeatable)"),
    "budget": ("--budget", "SIZE", "bytes for each day, or a whole budget in { }"),
    "ttl": ("--ttl", "DURATION", "default: as long as you have left"),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="exeat run", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    try:
        if sys.argv[1:2] not in (["run"], ["--help"], ["-h"]):
            raise ExeatError(
                "inside a sandbox the only command is `exeat run`",
                "`curl http://exeat.internal/` shows your rights, budget and last refusals",
            )
        return run(parser.parse_args(sys.argv[2:] if sys.argv[1] == "run" else ["--help"]))
    except ExeatError as error:
        report(error)
        return 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --agent NAME [--allow RULE | --grant FILE] [options] -- COMMAND"
    add = parser.add_argument
    add("--agent", metavar="NAME", required=True, help="a configured child, or a new name")
    add("--grant", type=Path, metavar="FILE", help="YAML or JSON, with an agent's keys")
    for key, (flag, value, text) in _GRANT_OPTIONS.items():
        add(flag, dest=key, metavar=value, action="append", default=[], help=text)
    add("--read-only", action="store_true", help="of the working folder and every mount")
    add("--env", metavar="NAME[=VALUE]", action="append", default=[], help="pass a variable on")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    fill_closed_streams()
    request = _request(args)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        try:
            launcher.connect(DOOR)
            last = _converse(launcher, request)
        except (EOFError, ConnectionError):
            raise ExeatError("the launcher has gone, or has too many callers") from None
    if last["kind"] == "failed":
        raise ExeatError(last["reason"], last["hint"])
    for line in last["summary"].splitlines():
        print(printable(line), file=sys.stderr)
    return int(last["code"])


def _request(args: argparse.Namespace) -> dict[str, Any]:
    """Files are read here, so that the launcher opens nothing that an agent has named."""
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise ExeatError("there is no command to run", "put it last: exeat run … -- bash")
    folder, grant = ".", None
    with suppress(OSError):
        folder = os.getcwd()
    if args.grant:
        try:
            with args.grant.open(errors="replace") as file:
                grant = file.read(door.MAX_MESSAGE)
        except OSError as error:
            raise ExeatError(f"can't read the grant {args.grant}: {error.strerror}") from None
    return {
        "name": args.agent,
        "grant": grant,
        "options": {key: getattr(args, key) for key in _GRANT_OPTIONS},
        "read_only": args.read_only,
        "argv": argv,
        "folder": folder,
        "environ": dict(os.environ),
        "env": args.env,
    }


def _converse(launcher: socket.socket, request: dict[str, Any]) -> dict[str, Any]:
    def relay(number: int, _: object = None) -> None:
        with suppress(OSError):
            door.send(launcher, "signal", signal=number)

    streams = Streams()
    pipes = streams.open_pipes()
    try:
        door.send(launcher, "run", list(pipes.values()), piped=list(pipes), **request)
    except ValueError:
        reason = f"the command, grant and environment may take {door.MAX_MESSAGE} bytes together"
        raise ExeatError(reason, "pass long text in a file") from None
    door.close_all(list(pipes.values()))
    signal.signal(signal.SIGWINCH, lambda *_: streams.resize())
    for number in RELAYED:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, relay)
    try:
        while True:
            event, descriptors = door.receive(launcher)
            if event["kind"] == "terminal":
                streams.attach_terminal(descriptors[0])
                door.send(launcher, "go")
            elif event["kind"] != "stopped":
                return event
            elif streams.is_interactive:
                streams.suspend()
                relay(signal.SIGCONT)
    finally:
        launcher.close()  # which ends the sibling, and so its output
        streams.close()
