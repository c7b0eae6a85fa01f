"""The command line. Only the module of the chosen command is imported.

A command's module has `add_arguments(parser)` and `run(args) -> int`. Its docstring opens its
`--help`, and its `EXAMPLES`, if any, close it.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from exeat import process
from exeat.spelling import suggest
from exeat.terminal import report
from policies.errors import ExeatError

ERROR = 2  # 1 is kept for answers: a denied request, a broken log


class Command(NamedTuple):
    module: str
    summary: str
    takes_config: bool = True


COMMANDS = {
    "demo": Command("demo", "Show the five promises against local servers", takes_config=False),
    "init": Command("init", "Write a commented exeat.yaml"),
    "run": Command("run", "Run a command in a sandbox behind the sidecar"),
    "serve": Command("serve", "Run the sidecar alone, for a sandbox of your own"),
    "check": Command("check", "Explain, link by link, whether a request would be allowed"),
    "budget": Command("budget", "Show what each agent has spent"),
    "budget grant": Command("grant", "Top up an agent's budget for its present window"),
    "approvals": Command("approvals", "List the requests that wait for a person"),
    "approvals list": Command("approvals", "The same"),
    "approvals show": Command("approvals_show", "Show one waiting request whole"),
    "approvals approve": Command("approve", "Let a waiting request go, once or for a time"),
    "approvals deny": Command("deny", "Refuse a waiting request, or end an approval"),
    "audit": Command("audit", "List the recorded requests"),
    "audit verify": Command("verify", "Prove that the audit log is whole"),
    "delegate": Command("delegate", "Sign a narrower chain for another holder's key"),
    "chain show": Command("chain_show", "Draw the agents, with their rights and budgets"),
    "key new": Command("key_new", "Make a key pair for a chain's holder", takes_config=False),
    "key show": Command("key_show", "Print this machine's public keys", takes_config=False),
    "revoke": Command("revoke", "Cut off an agent or a link, with its descendants"),
    "revoke list": Command("revoke_list", "List what is revoked"),
    "policy test": Command(
        "policy_test", "Run the Rego tests and the tables of expected decisions"
    ),
    "policy lint": Command("policy_lint", "Find rules that don't do what they seem to"),
    "policy build": Command("policy_build", "Make a signed bundle of the team's Rego"),
    "policy replay": Command("policy_replay", "Show what a new policy changes for past requests"),
    "policy learn": Command("policy_learn", "Draft the narrowest rules for past requests"),
    "policy import": Command(
        "policy_import", "Convert an OpenShell policy or a list of domains", takes_config=False
    ),
    "policy schema": Command(
        "policy_schema", "Print a JSON Schema, for editors", takes_config=False
    ),
    "secrets check": Command("secrets_check", "Prove that each secret can be read, showing none"),
    "seal": Command("seal", "Encrypt a secret to the sidecar's key, so that it can be committed"),
    "trust": Command("trust", "Accept a configuration that a sandbox could have written"),
    "doctor": Command("doctor", "Check this machine and the configuration"),
}

_OVERVIEW = """\
usage: exeat COMMAND [options]

A deny-by-default sidecar proxy for AI agent sandboxes.

commands:
{commands}

examples:
  exeat run --allow example.com -- curl https://example.com
  exeat init && exeat run --agent reviewer -- bash
  exeat check --agent reviewer GET https://api.github.com/repos/acme/app

`exeat COMMAND --help` lists a command's options, and `exeat --version` prints the version.
"""


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        process.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be UTF-8
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except ExeatError as error:
        report(error)
        return ERROR
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As after `| head`. Python flushes once more on its way out, so give it somewhere to.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        about = f"{error.filename}: " if error.filename else ""
        report(ExeatError(f"{about}{error.strerror or error}"))
        return ERROR


def parser_for(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    module = import_module(f"exeat.cli.{command.module}")
    examples = getattr(module, "EXAMPLES", "")
    parser = argparse.ArgumentParser(
        prog=f"exeat {name}",
        description=module.__doc__,
        epilog=f"examples:\n{examples}" if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation that works today would break with the next flag
    )
    if command.takes_config:
        parser.add_argument(
            "-c", "--config", type=Path, metavar="FILE", help="default: ./exeat.yaml"
        )
    module.add_arguments(parser)
    parser.set_defaults(_run=module.run)
    return parser


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"] and words[1:]:
        words = [*words[1:], "--help"]
    for length in (2, 1):
        if (name := " ".join(words[:length])) in COMMANDS:
            args = parser_for(name).parse_args(words[length:])
            return int(args._run(args))
    match words:
        case ["--version" | "-V", *_]:
            from exeat import __version__

            print(f"exeat {__version__}")
        case [] | ["--help" | "-h" | "help", *_]:
            rows = (f"  {name:<19}{command.summary}" for name, command in COMMANDS.items())
            print(_OVERVIEW.format(commands="\n".join(rows)), end="")
        case [option, *_] if option.startswith("-"):
            raise ExeatError(
                "options follow the command",
                "write the command first, as in `exeat audit verify -c FILE`",
            )
        case [group, *_] if members := [name for name in COMMANDS if name.startswith(f"{group} ")]:
            choices = " or ".join(f"`exeat {name}`" for name in members)
            raise ExeatError(f"`exeat {group}` needs a second word", f"use {choices}")
        case _:
            raise ExeatError(
                f"{words[0]!r} is not a command", suggest(words[0], COMMANDS, "commands")
            )
    return 0
