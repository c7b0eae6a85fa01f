"""Options that the commands about sandboxes share. `exeat.cli.options` is slow to import."""

import argparse
import os
from pathlib import Path
from typing import Any

from exeat.sandboxes.client.blocking import Sandbox
from exeat.sandboxes.client.line import Line, target_of
from exeat.sandboxes.client.pace import Blocking, at_once
from exeat.sandboxes.client.remote import Remote


def add_manager(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--manager", metavar="URL", help="one on another machine; default: EXEAT_MANAGER")
    add("--manager-ca", type=Path, metavar="FILE", help="its CA; default: EXEAT_MANAGER_CA")


def add_sandbox(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sandbox", metavar="SANDBOX", help="its name or id")
    add_manager(parser)


def add_life(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--visibility", choices=("private", "team", "everyone"), help="who may see and use it")
    add("--ttl", type=duration, metavar="DURATION", help="after which it is deleted, such as 2h")


def remote_from(args: argparse.Namespace) -> Remote | None:
    url = args.manager or (args.config is None and os.environ.get("EXEAT_MANAGER"))
    return Remote(url, ca_file=args.manager_ca) if url else None


def sandbox_from(args: argparse.Namespace, name: str | None = None) -> Sandbox:
    name = args.sandbox if name is None else name
    return Sandbox.get(name, config=args.config, remote=remote_from(args))


def ask(args: argparse.Namespace, method: str, path: str, body: object = None) -> Any:
    line = Line(target_of(args.config, remote_from(args)), Blocking())
    return at_once(line.call(method, path, body))


def duration(text: str) -> int:
    from policies.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
