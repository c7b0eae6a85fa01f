"""Accept a configuration that appeared or changed while a sandbox could write it.

It shows each such file, and accepts exactly what it showed. On a terminal it asks first.
"""

import argparse
import hashlib
import sys
from pathlib import Path

from exeat import trust
from exeat.config import load
from exeat.config.model import DEFAULT_FILE
from exeat.home import state_home
from exeat.terminal import counted, paint, printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat trust
  exeat trust -c deploy/exeat.yaml --yes
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="don't ask")


def run(args: argparse.Namespace) -> int:
    config, home = load(args.config or DEFAULT_FILE), state_home()
    digests = trust.fingerprints(config, args.config)
    doubted = trust.doubted(digests, home)
    for path in doubted:
        print(paint(printable(f"── {path}"), "bold"))
        for line in _contents(path, digests[path]):
            print(printable(line.expandtabs()))
    if doubted and not args.yes and sys.stdin.isatty() and not _agrees():
        print("Not trusted.")
        return 1
    trust.accept(digests, home)
    shown = printable(str(config.path))
    print(f"Trusted {counted(len(doubted), 'file')}." if doubted else f"{shown} is trusted.")
    return 0


def _contents(path: Path, digest: str) -> list[str]:
    if not path.is_file():
        return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else ["(missing)"]
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise ExeatError(f"{path} is still changing", "stop the sandbox that writes it")
    if content.startswith((b"\x1f\x8b", b"\0asm")):
        return [f"(a built bundle of {counted(len(content), 'byte')}, SHA-256 {digest})"]
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return content.decode(encoding, errors="replace").splitlines()


def _agrees() -> bool:
    try:
        return input("Trust this? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
