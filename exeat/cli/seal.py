"""Encrypt a secret, with its hosts and an expiry, so that only the sidecar can read it.

The value comes from standard input, or from a prompt. The line that is printed is a secret's
`source`, and is safe to commit.
"""

import argparse
import getpass
import os
import sys
import time
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from exeat.cli.options import duration
from exeat.config import load
from exeat.terminal import note
from policies.errors import ExeatError, Refusal
from tokenizer.config import Hosts
from tokenizer.material import MAX_MATERIAL
from tokenizer.sealed import OpenKey, Sealed, new_open_key

EXAMPLES = """\
  exeat seal --new-key ~/.config/exeat/open.key
  exeat seal --host api.github.com --expires 90d
  gh auth token | exeat seal --host api.github.com --expires 30d --to "$SEAL_KEY"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", action="append", metavar="HOST[:PORT]", help="may receive it; repeat for more"
    )
    parser.add_argument("--expires", type=duration, metavar="DURATION", help="from now, like 90d")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--to", metavar="KEY", help="a seal key (default: the configuration's)")
    key.add_argument(
        "--new-key", type=Path, metavar="FILE", help="write an open key, and print its seal key"
    )
    key.add_argument("--show-key", action="store_true", help="print the configuration's seal key")


def run(args: argparse.Namespace) -> int:
    if args.new_key:
        print(_write_key(args.new_key))
    elif args.show_key:
        print(_configured_key(args.config))
    else:
        if not (args.host and args.expires):
            raise ExeatError(
                "a sealed secret needs its hosts and an expiry",
                "write them like --host api.github.com --expires 90d",
            )
        hosts, key = _hosts(args.host), args.to or _configured_key(args.config)
        sealed = Sealed(_read_value(), hosts, int(time.time()) + args.expires)
        print(f"sealed:{sealed.seal(key)}")
    return 0


def _write_key(path: Path) -> str:
    key = new_open_key()
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key + b"\n")
    except OSError as error:
        raise ExeatError(f"can't write {path}: {error.strerror}", "name a new file") from None
    note(f"wrote {path}; keep it out of any repository, and name it in tokenizer.open_key")
    return OpenKey(key).seal_key


def _configured_key(file: Path | None) -> str:
    import asyncio
    from contextlib import closing

    from tokenizer.store import SecretStore

    config = load(file)
    if (section := config.tokenizer) is None:
        raise ExeatError("tokenizer.open_key is not set", "set it, or give a seal key with --to")

    async def read() -> str:
        with closing(SecretStore({}, os.environ, sections=config.sections)) as store:
            return OpenKey((await store.own("open_key", section.secret)).reveal()).seal_key

    try:
        return asyncio.run(read())
    except Refusal as refusal:
        raise ExeatError(refusal.reason, "give the seal key with --to") from None


def _hosts(texts: list[str]) -> tuple[str, ...]:
    try:
        return TypeAdapter[tuple[str, ...]](Hosts).validate_python(texts)
    except ValidationError as error:
        raise ExeatError(f"--host: {error.errors()[0]['ctx']['error']}") from None


def _read_value() -> bytes:
    if sys.stdin.isatty():
        value = getpass.getpass("Secret: ").encode()
    else:
        value = sys.stdin.buffer.read(MAX_MATERIAL + 1)
    if len(value) > MAX_MATERIAL or not value.strip():
        raise ExeatError(
            f"a secret has 1 to {MAX_MATERIAL} bytes", "pipe it in, or type it at the prompt"
        )
    return value.rstrip(b"\r\n")
