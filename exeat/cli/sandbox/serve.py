"""Run the manager of a configuration's sandboxes: their one sidecar, and their REST API.

The other commands and the Python API start it when they need it. Run it yourself as a service, or
to listen on TCP. When it stops, ephemeral sandboxes are removed and the others hibernated.
"""

import argparse

from exeat.cli.sandbox.options import duration
from exeat.sandboxes.client.local import Local
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat sandbox serve
  exeat sandbox serve -c /etc/exeat/exeat.yaml --listen 0.0.0.0:8444
  exeat sandbox serve --detach
  exeat sandbox serve --stop
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", metavar="ADDR:PORT", help="on TCP too; default: sandboxes.listen")
    add("--idle", type=duration, metavar="DURATION", help="end after so long with nothing awake")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--detach", action="store_true", help="start it if need be, and print its socket")
    either("--stop", action="store_true", help="end the one that is running")


def run(args: argparse.Namespace) -> int:
    local = Local.of(args.config)
    if (args.detach or args.stop) and (args.listen or args.idle):
        raise ExeatError("--listen and --idle are for the foreground", "set sandboxes.listen")
    if args.stop:
        note(f"{local} {'has stopped' if local.stop() else 'was not running'}")
    elif args.detach:
        local.dial().close()
        print(local.socket)
    else:
        from exeat.sandboxes.api.daemon import manage

        manage(args.config, local, args.listen, args.idle)
    return 0
