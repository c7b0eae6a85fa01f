"""Write a commented configuration to start from. An existing file is never overwritten."""

import argparse
import shlex
from importlib.resources import files

from exeat.config.model import DEFAULT_FILE
from exeat.terminal import printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat init
  exeat init -c agents/ci.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`-c`, which the commands share, is the only option."""


def run(args: argparse.Namespace) -> int:
    path = args.config or DEFAULT_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:  # exclusive, so not through a symbolic link either
            file.write(files("exeat").joinpath("starter.yaml").read_bytes())
    except FileExistsError:
        raise ExeatError(
            f"{path} already exists, and was left as it is", "edit it, or name another with -c"
        ) from None
    option = f" -c {printable(shlex.quote(str(path)))}" if args.config else ""
    url = "https://api.github.com/repos/git/git"
    print(f"Wrote {printable(str(path))}, with the agents lead and reviewer. Next:\n")
    print(f"  exeat check{option} --agent reviewer GET {url}")
    print(f"  exeat run{option} --agent reviewer -- curl {url}")
    print(f"  exeat audit{option}")
    return 0
