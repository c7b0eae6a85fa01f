"""Draft the narrowest rules that allow the recorded requests, as a diff to review.

The diff goes to standard output, for `git apply` or `patch -p1`, and no file is changed. Learning
never undoes a deny, and never lets a secret go anywhere new. It sends nothing, unless you ask for
--open-network: a refused command stops at its first refusal, and that lets it run to its end.
"""

import argparse
import asyncio
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from broker.config import AgentConfig, delegations, lineage
from exeat.cli.policy_replay import add_records, nothing_recorded
from exeat.config import Config, load
from exeat.config.model import AD_HOC_AGENT, DEFAULT_FILE, VERSION, default_project
from exeat.home import state_home
from exeat.terminal import counted, note
from exeat.toolkit.learn import MAX_DISTINCT, Learner, Lesson
from exeat.toolkit.patching import patched, unified_diff, written_rules
from exeat.toolkit.recorded import Recording, Scope
from exeat.toolkit.writing import flow
from exeat.trust import guarded_disk
from policies.config import PolicyConfig
from policies.errors import ExeatError
from policies.grants import AllowRule
from policies.policy import Policy

EXAMPLES = """\
  exeat policy learn --agent reviewer --since 1h > learned.diff && git apply learned.diff
  exeat policy learn --agent lead --replace
  exeat policy learn --agent builder --open-network -- make test
"""

MAX_SHOWN = 10  # requests for each reason, and rules for each agent

_NEW_FILE = f"version: {VERSION}\nagents:\n  {AD_HOC_AGENT}:\n    allow: []\n".encode()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--open-network -- COMMAND [ARG ...]]"
    add = parser.add_argument
    add_records(parser)
    add("--replace", action="store_true", help="drop the agent's rules for those that it needed")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--addresses", metavar="RANGE", type=_range, help="grant it to the hosts in it", **many)
    add("--mount", metavar="SRC[:DST][:ro|rw]", help="for COMMAND, as in `exeat run`", **many)
    add("--env", metavar="NAME[=VALUE]", help="for COMMAND, as in `exeat run`", **many)
    add(
        "--open-network",
        action="store_true",
        help="run COMMAND in a sandbox that can reach EVERY public host, and learn from that run",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if bool(command) != args.open_network:
        raise ExeatError(
            "a command and --open-network go together",
            "write `exeat policy learn --open-network -- COMMAND` to let it reach any public host, "
            "or use `exeat run` and then `exeat policy learn`",
        )
    config, data = _configuration(args.config)
    agent = config.choose_agent(args.agent.split("/")[-1]) if args.agent else None
    scope = Scope(args.project or config.project, agent and config.agent_path(agent), args.since)
    if command:
        agent = config.choose_agent(agent)
        scope = Scope(config.project, config.agent_path(agent), time.time())
        _run_openly(args, config, agent, command)

    home, text = state_home(), data or _NEW_FILE
    below = [name for name in config.agents if not agent or agent in lineage(config.agents, name)]
    learner = Learner(
        config,
        written_rules(text),
        Policy.load(
            config.policy.model_copy(update={"shadow": None}), home / "cache", guarded_disk(home)
        ),
        Policy.load(PolicyConfig(), home / "cache"),
        replacing=below if args.replace else (),
        addresses=args.addresses,
    )
    recording = Recording(home, scope)
    lesson = asyncio.run(learner.learn(recording))
    for remark, count in recording.skipped.items():
        note(f"not learned from: {counted(count, 'request')} that {remark}")
    _tell_what_is_left_out(lesson)
    if not lesson.read:
        note(nothing_recorded(scope))
    elif (draft := patched(text, lesson.edits)) == text:
        note(
            f"no rule to add for {counted(lesson.read, 'request')}; --replace narrows the old ones"
        )
    else:
        sys.stdout.buffer.write(unified_diff(data, draft, os.fsencode(_shown(config.path))))
        rules = counted(sum(len(edit.rules) for edit in lesson.edits.values()), "rule")
        note(
            f"{rules} from {counted(lesson.read, 'request')}, which the agent chose: read each one"
        )
    return 0


def _configuration(path: Path | None) -> tuple[Config, bytes | None]:
    """With no file, the agent is that of `exeat run --allow`, and the diff creates one."""
    if not path and not os.path.lexists(DEFAULT_FILE):
        return Config(default_project(Path.cwd()), agents={AD_HOC_AGENT: AgentConfig()}), None
    config = load(path)
    data = (path or DEFAULT_FILE).read_bytes()
    if sha256(data).hexdigest() != config.digest:
        raise ExeatError(f"{config.path} changed while it was read", "run this again")
    return config, data


def _run_openly(args: argparse.Namespace, config: Config, agent: str, command: list[str]) -> None:
    """`*` matches public hosts alone and never carries a secret, and every deny still holds."""
    from exeat.cli import parser_for
    from exeat.cli import run as runner

    everywhere = AllowRule(host="*")
    opened = {
        name: config.agents[name].model_copy(update={"allow": (*grant.allow, everywhere)})
        for name, grant, _ in delegations(config.agents, agent)
    }
    options = [f"--mount={each}" for each in args.mount] + [f"--env={each}" for each in args.env]
    asked = parser_for("run").parse_args([f"--agent={agent}", *options, "--", *command])
    asked.config = args.config
    note(
        f"WARNING: THE NETWORK IS OPEN. For this run, {agent} can send anything that it can read "
        "to any public host. Run only code that you trust."
    )
    with _output_to_stderr():
        code = runner.launch(asked, lambda _: replace(config, agents=config.agents | opened))
    failure = f"; the command exited {code}, so it may not have asked for all that it needs"
    note(f"the network is closed again{failure if code else ''}")


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Or the command could write its own lines into the diff."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _tell_what_is_left_out(lesson: Lesson) -> None:
    for why, requests in lesson.left_out.items():
        _list(f"left out, since {why}:", requests)
    for agent, rules in lesson.withheld.items():
        _list(f"if the secret may go there, add to the rules of {agent} by hand:", map(flow, rules))
    if lesson.unread:
        left = counted(lesson.unread, "request")
        note(f"{left} came after {MAX_DISTINCT:,} different ones; learn from less, with --since")


def _list(title: str, items: Iterable[str]) -> None:
    lines = list(items)
    note(title)
    for line in lines[:MAX_SHOWN]:
        note(f"  {line}")
    if len(lines) > MAX_SHOWN:
        note(f"  and {len(lines) - MAX_SHOWN:,} more")


def _shown(path: Path | None) -> Path:
    """From the working folder if it is below that, and otherwise from its own."""
    if path is None:
        return DEFAULT_FILE
    here = Path.cwd().resolve()
    return path.relative_to(here if path.is_relative_to(here) else path.parent)


def _range(text: str) -> str:
    try:
        return str(ip_network(text.strip()))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}; write it like 10.20.0.0/16") from None
