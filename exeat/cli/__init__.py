"""The command line. Only the module of the chosen command is imported.

A command's module has `add_arguments(parser)` and `run(args) -> int`. Its docstring opens its
`--help`, and its `EXAMPLES`, if any, close it.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterable, Sequence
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
    "audit show": Command("audit_show", "Show one decision whole"),
    "audit sql": Command("audit_sql", "Run read-only SQL on the log"),
    "audit findings": Command("audit_findings", "List what deserves a look"),
    "audit reconcile": Command("audit_reconcile", "Check the ledger against the log"),
    "audit reindex": Command("audit_reindex", "Build the log's index anew"),
    "audit checkpoint": Command("audit_checkpoint", "Write the log's heads, to keep elsewhere"),
    "audit export": Command("audit_export", "Write a bundle that anyone can verify offline"),
    "audit prune": Command("audit_prune", "Compress and remove old segments, on the record"),
    "audit forward": Command("audit_forward", "Send the log to a collector"),
    "console": Command("console", "Serve this machine's web console"),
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
    "policy push": Command("policy_push", "Publish a revision to the fleet"),
    "policy revisions": Command("policy_revisions", "List the revisions that were published"),
    "policy rollback": Command("policy_rollback", "Put an earlier revision back in force"),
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
    "broker": Command("broker", "Serve a fleet's budgets, revocations, secrets and log"),
    "broker keys": Command("broker_keys", "Make or rotate the keys that replicas share"),
    "login": Command("login", "Sign in to a broker"),
    "token new": Command("token_new", "Make an API token or an enrolment token"),
    "token list": Command("token_list", "List the tokens"),
    "token revoke": Command("token_revoke", "End a token"),
    "bind": Command("bind", "Give a waiting sidecar its agent"),
    "credential new": Command("credential_new", "Let a sandbox use the gateway"),
    "credential list": Command("credential_list", "List the gateway's credentials"),
    "credential revoke": Command("credential_revoke", "Shut a sandbox out of the gateway"),
    "inject": Command("inject", "Put the sidecar into Kubernetes manifests"),
    "webhook": Command("webhook", "Serve Kubernetes' admission webhook"),
    "pod init": Command("pod_init", "Capture a pod's traffic, as its first step", False),
    "pod sidecar": Command("pod_sidecar", "Be a pod's sidecar", takes_config=False),
    "pod relay": Command("pod_relay", "Lead a pod's traffic to the gateway", takes_config=False),
    "pod exchange": Command(
        "pod_exchange", "Trade pods' tokens for gateway credentials", takes_config=False
    ),
    "sandbox create": Command("sandbox.create", "Make a lasting sandbox, or find it by its key"),
    "sandbox exec": Command("sandbox.exec", "Run a command in one"),
    "sandbox cp": Command("sandbox.cp", "Copy files in or out"),
    "sandbox list": Command("sandbox.list", "List them"),
    "sandbox attach": Command("sandbox.attach", "Give one an agent, and so a network"),
    "sandbox detach": Command("sandbox.detach", "Take an agent out"),
    "sandbox hibernate": Command("sandbox.hibernate", "Stop its processes and keep its files"),
    "sandbox resume": Command("sandbox.resume", "Wake one"),
    "sandbox snapshot": Command("sandbox.snapshot", "Save its files"),
    "sandbox restore": Command("sandbox.restore", "Go back to a snapshot"),
    "sandbox fork": Command("sandbox.fork", "Copy one"),
    "sandbox rm": Command("sandbox.rm", "Remove one"),
    "sandbox serve": Command("sandbox.serve", "Run this machine's manager of sandboxes"),
    "mcp": Command("mcp", "Offer sandboxes as MCP tools"),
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
    if argv is not None:
        return _run(argv)
    process.prepare()
    return process.ending(_run(sys.argv[1:]))


def _run(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be UTF-8
    try:
        try:
            return _dispatch(list(argv))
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


def _members(group: str) -> list[str]:
    return [name for name in COMMANDS if name.startswith(f"{group} ")]


def _rows(names: Iterable[str]) -> str:
    return "\n".join(f"  {name:<19}{COMMANDS[name].summary}" for name in names)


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
            print(_OVERVIEW.format(commands=_rows(COMMANDS)), end="")
        case [option, *_] if option.startswith("-"):
            raise ExeatError(
                "options follow the command",
                "write the command first, as in `exeat audit verify -c FILE`",
            )
        case [group, "--help" | "-h", *_] if members := _members(group):
            print(f"usage: exeat {group} COMMAND [options]\n\ncommands:\n{_rows(members)}")
        case [group, *rest] if members := _members(group):
            seconds = [name.removeprefix(f"{group} ") for name in members]
            if rest and not rest[0].startswith("-"):
                reason = f"`exeat {group}` has no command {rest[0]!r}"
                raise ExeatError(reason, suggest(rest[0], seconds, "commands"))
            raise ExeatError(f"`exeat {group}` needs a second word", f"use {', '.join(seconds)}")
        case _:
            raise ExeatError(
                f"{words[0]!r} is not a command", suggest(words[0], COMMANDS, "commands")
            )
    return 0
