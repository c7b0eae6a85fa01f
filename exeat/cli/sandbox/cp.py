"""Copy a file or a folder into a sandbox's workspace, or out of it.

A place in a sandbox is SANDBOX:PATH. As with cp, a copy to a folder that exists, or to a path that
ends in /, goes inside it; and FOLDER/. is what the folder holds. No link is followed in a sandbox,
and one that leads out of a folder is not copied out.
"""

import argparse
import os
import posixpath
import re

from exeat.cli.sandbox.options import add_manager, sandbox_from
from exeat.sandboxes.client.blocking import Sandbox
from exeat.terminal import counted, note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat sandbox cp ./src app:
  exeat sandbox cp app:reports/tests.xml .
"""
_INSIDE = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*):(.*)", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("target", metavar="TARGET")
    add_manager(parser)


def run(args: argparse.Namespace) -> int:
    source, target = _INSIDE.fullmatch(args.source), _INSIDE.fullmatch(args.target)
    if target and not source:
        box, path = sandbox_from(args, target[1]), target[2]
        is_into = path.endswith("/") or _is_folder(box, path)
        box.upload(args.source, posixpath.join(path, _name(args.source)) if is_into else path)
    elif source and not target:
        is_into = args.target.endswith("/") or os.path.isdir(args.target)
        place = os.path.join(args.target, _name(source[2])) if is_into else args.target
        if left_out := sandbox_from(args, source[1]).download(source[2], place):
            first = ", ".join(left_out[:3])
            note(f"left out {counted(len(left_out), 'link')} leading out of the folder: {first}")
    else:
        hint = "write that one as SANDBOX:PATH, and put ./ before a file's name that has a colon"
        raise ExeatError("one of the two places must be in a sandbox, and one here", hint)
    return 0


def _name(path: str) -> str:
    """Empty for what a folder holds."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _is_folder(box: Sandbox, path: str) -> bool:
    try:
        box.list_files(path)
    except ExeatError:  # if that matters, the copy meets it too
        return False
    return True
