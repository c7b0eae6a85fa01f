"""Run a command in a sandbox whose only way out is the sidecar.

The command gets the working folder, your tools, a home of its own and a placeholder for each of
the agent's secrets. Its terminal, signals and exit code are passed on.
"""

import argparse
import hashlib
import os
import sys
from contextlib import closing
from pathlib import Path

from exeat.admission import sandbox_spec, sandbox_variables
from exeat.cli.options import add_identity, identity_from
from exeat.config import Config, load
from exeat.config.model import DEFAULT_FILE
from exeat.environment import (
    SYSTEM_BUNDLES,
    TrustFiles,
    client_environment,
    git_environment,
    write_trust_files,
)
from exeat.home import state_home
from exeat.identity import Identity
from exeat.links import real, within_any
from exeat.runtimes.base import Command, Sandbox
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime
from exeat.runtimes.view import SYSTEM_FOLDERS
from exeat.terminal import note, printable
from exeat.trust import require_trusted, sandbox_may_write
from policies.errors import ExeatError

EXAMPLES = """\
  exeat run --agent reviewer -- git clone https://github.com/acme/app
  exeat run --agent lead --task PROJ-42 --mount ../docs --env DEBUG=1 -- bash
  exeat run --allow example.com -- curl https://example.com
"""

_TRUST_INSIDE = TrustFiles.inside(Path("/etc/exeat-ca"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--runtime", metavar="NAME", default=DEFAULT_RUNTIME, help="default: %(default)s")
    add(
        "--engine",
        choices=("auto", "mitmproxy"),
        default="auto",
        help="mitmproxy serves HTTP/1.1 too, and not only HTTP/2",
    )
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    _fill_closed_streams()
    argv = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise ExeatError("there is no command to run", "put it last: exeat run … -- bash")
    runtime, config, home = find_runtime(args.runtime), _configuration(args), state_home()
    require_trusted(config, home, named=args.config)
    identity = identity_from(args, config)
    variables = sandbox_variables(config, args.env, os.environ)
    spec = sandbox_spec(config, identity.name, args.mount, home, os.environ, args.key)
    if spec.workspace is None:
        note(
            f"{Path.cwd()} holds too much to share, so the command starts in its own home, "
            f"{spec.home}; run it from a project's folder to share that"
        )
    with sandbox_may_write(spec.writable, home), closing(runtime.create(spec)) as sandbox:
        from exeat.session import run_loop  # the sandbox is being built meanwhile

        return run_loop(_serve(sandbox, config, identity, args, Command(argv, variables, {})))


async def _serve(
    sandbox: Sandbox, config: Config, identity: Identity, args: argparse.Namespace, asked: Command
) -> int:
    from exeat.session import Session

    async with Session.open(
        config, identity=identity, engine=args.engine, runtime=args.runtime, renew=False
    ) as session:
        files = _trust_files(session.ca_pem, config)
        listeners = await sandbox.listeners()
        for warning in sandbox.warnings:
            note(warning)
        variables = {
            **client_environment(
                "http://{}:{}".format(*listeners.proxy.getsockname()), _TRUST_INSIDE
            ),
            **config.client_settings(link.grant for link in session.chain.links),
            **git_environment(session.secrets, session.placeholders.of),
            **asked.environment,
            **session.placeholders.environment(),
        }
        await session.attach(listeners)
        code = await sandbox.run(Command(asked.argv, variables, files))
    for line in session.refusal_summary().splitlines():
        print(printable(line), file=sys.stderr)
    return code


def _configuration(args: argparse.Namespace) -> Config:
    if not (args.allow or args.config or args.agent or args.chain or os.path.lexists(DEFAULT_FILE)):
        raise ExeatError(
            f"there is no {DEFAULT_FILE} here",
            "write one with `exeat init`, name yours with -c FILE, or do without: --allow HOST",
        )
    if not args.allow:
        return load(args.config or DEFAULT_FILE)
    if args.config or args.agent or args.chain:
        raise ExeatError(
            "--allow stands in for a configuration, so it can't go with --agent or -c",
            "add the host to the agent's `allow:`",
        )
    return Config.ad_hoc(args.allow)


def _trust_files(ca_pem: bytes, config: Config) -> dict[Path, bytes]:
    extra_ca = config.upstream.ca_file
    key = hashlib.sha256(os.fsencode(extra_ca or "")).hexdigest()[:16]
    cached = write_trust_files(state_home() / "cache" / f"roots-{key}", ca_pem, extra_ca)
    # Over the system's too, for programs that read no variable or are given none.
    systems = (real(path) for path in SYSTEM_BUNDLES if path.is_file())
    bundles = [_TRUST_INSIDE.bundle, *(p for p in systems if within_any(p, SYSTEM_FOLDERS))]
    files = dict.fromkeys(bundles, cached.bundle.read_bytes())
    return files | {_TRUST_INSIDE.java_store: cached.java_store.read_bytes()}


def _fill_closed_streams() -> None:
    """Or the next file opened, perhaps a key, would be taken for the command's input."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
