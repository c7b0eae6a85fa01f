"""Run a command in a sandbox whose only way out is the sidecar.

The command gets the working folder, your tools, a home of its own and a placeholder for each of
the agent's secrets. Its terminal, signals and exit code are passed on.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from exeat.admission import sandbox_spec, sandbox_variables
from exeat.cli.options import add_identity, identity_from
from exeat.config import Config
from exeat.config.model import DEFAULT_FILE
from exeat.cost.warden import Warden
from exeat.desk import inside
from exeat.fleet.link import own_config
from exeat.home import state_home
from exeat.identity import Identity
from exeat.placement import Placement, place
from exeat.runtimes.base import Command, Sandbox
from exeat.runtimes.programs import require_out_of_reach
from exeat.runtimes.streams import fill_closed_streams
from exeat.terminal import note, printable
from exeat.trust import once_writable, require_trusted, sandbox_may_write
from policies.errors import ExeatError

if TYPE_CHECKING:
    from sidecar.engines.choice import EngineName

EXAMPLES = """\
  exeat run --agent reviewer -- git clone https://github.com/acme/app
  exeat run --agent lead --task PROJ-42 --mount ../docs --env DEBUG=1 -- bash
  exeat run --allow example.com -- curl https://example.com
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    if inside.PROGRAM.exists():
        inside.add_arguments(parser)
        return
    parser.usage = (
        "%(prog)s (--agent NAME | --chain FILE | --allow HOST) [options] -- COMMAND [ARG ...]"
    )
    add = parser.add_argument
    add_identity(parser)
    add(
        "--allow",
        metavar="HOST",
        action="append",
        default=[],
        help="with no configuration: a host[:port] or a capability, such as pypi (repeatable)",
    )
    add(
        "--mount",
        metavar="SRC[:DST][:ro|rw]",
        action="append",
        default=[],
        help="let a file or folder in, read-only by default (repeatable)",
    )
    add(
        "--env",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="let a variable in (repeatable)",
    )
    add("--image", metavar="NAME|FOLDER", help="the root file system, for a runtime that takes one")
    add("--profile", metavar="NAME", help="from the configuration, in place of the agent's own")
    add("--runtime", metavar="NAME", help="default: the lightest that is strong enough")
    add(
        "--engine",
        choices=("auto", "mitmproxy"),
        default="auto",
        help="mitmproxy serves HTTP/1.1 too, and not only HTTP/2",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if inside.PROGRAM.exists():  # a venv's own exeat may come first on a sandbox's PATH
        return inside.run(args)
    return launch(args, _configuration)


def launch(args: argparse.Namespace, configuration: Callable[[argparse.Namespace], Config]) -> int:
    fill_closed_streams()
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise ExeatError("there is no command to run", "put it last: exeat run … -- bash")
    config, home = configuration(args), state_home()
    require_trusted(config, home, named=args.config)
    if config.broker:
        from exeat.fleet.charter import joined

        config = joined(config, home)
    identity = identity_from(args, config)
    identity.once = True
    variables = sandbox_variables(config, args.env, os.environ)
    chain = identity.hold(config, home).chain
    placement = place(
        config, chain, time.time(), profile=args.profile, runtime=args.runtime, image=args.image
    )
    profile = placement.profile
    spec = sandbox_spec(config, identity.name, args.mount, home, os.environ, args.key, profile)
    if placement.image and placement.image.startswith("/"):
        writable = [*once_writable(home), *spec.writable]
        require_out_of_reach("the image", Path(placement.image), writable)
    if spec.workspace is None and profile.workspace != "isolated":
        note(
            f"{Path.cwd()} holds too much to share, so the command starts in its own home, "
            f"{spec.home}; run it from a project's folder to share that"
        )
    with ExitStack() as stack:
        stack.enter_context(sandbox_may_write(spec.writable, home))
        warden = Warden(chain, placement.limits, profile.ttl, config.prices)
        stack.callback(warden.close)
        cgroups = warden.cgroup.leaves if warden.cgroup else ()
        spec = replace(spec, image=placement.image, limits=placement.limits, cgroups=cgroups)
        sandbox = stack.enter_context(closing(placement.runtime.create(spec)))
        from exeat.session import run_loop  # the sandbox is being built meanwhile

        asked = Command(argv, variables, {})
        return run_loop(_serve(sandbox, placement, warden, config, identity, args.engine, asked))


async def _serve(
    sandbox: Sandbox,
    placement: Placement,
    warden: Warden,
    config: Config,
    identity: Identity,
    engine: "EngineName",
    asked: Command,
) -> int:
    from exeat.desk.furnishing import furnish, sandbox_files
    from exeat.desk.siblings import Siblings
    from exeat.session import Session

    async with Session.open(
        config,
        identity=identity,
        engine=engine,
        runtime=placement.runtime.name,
        placement=placement,
    ) as session:
        files = sandbox_files(session.ca_pem, config, session.home)
        listeners = await sandbox.listeners()
        for warning in sandbox.warnings:
            note(warning)
        await session.attach(listeners, sandbox.credential)
        root = session.family.root
        command = furnish(Command(asked.argv, asked.environment, files), root, config)
        siblings = Siblings(session.family, files, placement, warden)
        async with warden.watching(sandbox, root.caller, session.family.broker):
            code = await siblings.run(root, sandbox, command)
    for line in session.refusal_summary().splitlines():
        print(printable(line), file=sys.stderr)
    for line in warden.last_words:
        note(line)
    return warden.exit_code(code)


def _configuration(args: argparse.Namespace) -> Config:
    named = args.allow or args.config or args.agent or args.chain or os.environ.get("EXEAT_BROKER")
    if not (named or os.path.lexists(DEFAULT_FILE)):
        raise ExeatError(
            f"there is no {DEFAULT_FILE} here",
            "write one with `exeat init`, name yours with -c FILE, or do without: --allow HOST",
        )
    if not args.allow:
        return own_config(args.config)
    if args.config or args.agent or args.chain:
        raise ExeatError(
            "--allow stands in for a configuration, so it can't go with --agent or -c",
            "add the host to the agent's `allow:`",
        )
    if os.environ.get("EXEAT_BROKER"):
        note("--allow joins no broker, so this run is in this machine's log and not the fleet's")
    return Config.ad_hoc(args.allow)
