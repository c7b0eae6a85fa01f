"""Run a command in a sandbox, which wakes it. Input, output, signals and the exit code pass.

If both input and output are a terminal, so is the command's. It exits with 124 after its time-out.
"""

import argparse
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from exeat.cli.sandbox.options import add_sandbox, duration, sandbox_from
from exeat.runtimes.streams import RELAYED, fill_closed_streams
from exeat.sandboxes.client.process import Process
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat sandbox exec app -- bash
  exeat sandbox exec app --agent reviewer --timeout 10m -- make test
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SANDBOX [options] -- COMMAND [ARG ...]"
    add_sandbox(parser)
    add = parser.add_argument
    add("--agent", metavar="NAME", help="whose rights it has; optional if only one is attached")
    add("--timeout", type=duration, metavar="DURATION", help="default: sandboxes.command_timeout")
    add("--cwd", metavar="FOLDER", help="default: /workspace")
    add("--env", metavar="NAME=VALUE", action="append", default=[], help="set one (repeatable)")
    add("--terminal", action=argparse.BooleanOptionalAction, help="give it one, or pipes")
    add("command", nargs=argparse.PARSER, metavar="COMMAND", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    fill_closed_streams()
    if bare := [setting for setting in args.env if "=" not in setting]:
        raise ExeatError(f"--env {bare[0]} has no value", "write it like --env DEBUG=1")
    variables = dict(setting.split("=", 1) for setting in args.env)
    has_terminal = os.isatty(0) and os.isatty(1) if args.terminal is None else args.terminal
    if has_terminal and os.environ.get("TERM"):
        variables.setdefault("TERM", os.environ["TERM"])
    process = sandbox_from(args).start(
        args.command[1:] if args.command[0] == "--" else args.command,
        agent=args.agent,
        cwd=args.cwd,
        env=variables,
        timeout=args.timeout,
        stdin=True,
        terminal=_size() if has_terminal else None,
    )
    with process, _raw() if has_terminal and os.isatty(0) else nullcontext():
        for number in RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: process.signal(number))
        if has_terminal:
            signal.signal(signal.SIGWINCH, lambda *_: process.resize(*_size()))
        threading.Thread(target=_pass_input, args=(process,), daemon=True).start()
        for output in process:
            _write(1 if output.stream == "stdout" else 2, output.data)
        result = process.wait()
    if result.stopped:
        note(f"the command was stopped: {result.stopped}")
    return result.exit_code


def _pass_input(process: Process) -> None:
    with suppress(ExeatError):  # the output's end tells what went wrong
        with suppress(OSError):
            while data := _read():
                process.write(data)
        process.close_stdin()


def _read() -> bytes:
    select.select([0], [], [])  # whoever shares it may have made it non-blocking
    return os.read(0, 1 << 18)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        with suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


def _size() -> tuple[int, int]:
    for descriptor in (1, 0):
        with suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return size
    return 24, 80


@contextmanager
def _raw() -> Iterator[None]:
    cooked = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        # Flushed, or the terminal's answer to a query from the sandbox would reach the shell.
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSAFLUSH, cooked)
