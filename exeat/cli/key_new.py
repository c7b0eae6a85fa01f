"""Make a key pair for the holder of a chain: FILE, which stays with the holder, and FILE.pub.

Keep FILE out of any sandbox's workspace. Without a key of its own, a chain is held with this
machine's, which `exeat key show` prints.
"""

import argparse
import os
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.keyfiles import public_text
from broker.keys import private_pem
from exeat.terminal import note
from policies.errors import ExeatError

EXAMPLES = """\
  exeat key new ci.key
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="never overwritten")


def run(args: argparse.Namespace) -> int:
    private, public = args.file, Path(f"{args.file}.pub")
    for path in (private, public):
        if os.path.lexists(path):
            raise ExeatError(f"{path} exists", "choose another name, or remove it first")
    key = Ed25519PrivateKey.generate()
    with open(private, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(private_pem(key))
    with public.open("x") as text:
        print(public_text(key.public_key()), file=text)
    note(f"wrote {private} and {public}; give the second to `exeat delegate --holder`")
    print(public_text(key.public_key()))
    return 0
