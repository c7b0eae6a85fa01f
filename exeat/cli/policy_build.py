"""Compile the team's Rego and data into an OPA bundle, and sign it.

Sidecars load the bundle from a file or a URL, and need no `opa` to do so. Each build gets a higher
serial than the last, and a sidecar that checks signatures never goes back to a lower one.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from exeat.config import load
from exeat.home import state_home
from exeat.terminal import note
from exeat.trust import guarded_disk
from policies.bundles import LABEL, SIGNATURES
from policies.compiler import compile_rego
from policies.disk import Disk
from policies.embedded import Embedded, LacksBuiltIn
from policies.errors import ExeatError
from policies.revisions import revision_of
from policies.signing import new_key, signatures

EXAMPLES = """\
  exeat policy build --new-key ~/keys/policy.key
  exeat policy build ./org-policy --key ~/keys/policy.key --revision $(git rev-parse --short HEAD)
"""
TRIAL_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rego", nargs="*", type=Path, metavar="PATH", help="default: policy.rego's sources")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("bundle.tar.gz"),
        metavar="FILE",
        help="default: %(default)s",
    )
    add("--revision", metavar="LABEL", help="names the bundle in each record (default: the time)")
    add("--serial", type=int, metavar="N", help="default: milliseconds since 1970")
    key = parser.add_mutually_exclusive_group(required=True).add_argument
    key("--key", type=Path, metavar="FILE", help="sign with this private key")
    key("--unsigned", action="store_true", help="for a sidecar that has no bundle_keys")
    key("--new-key", type=Path, metavar="FILE", help="only write a key to FILE and FILE.pub")


def run(args: argparse.Namespace) -> int:
    if args.new_key:
        _write_key(args.new_key)
        return 0
    now = time.time()
    label = args.revision or time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    serial = int(now * 1000) if args.serial is None else args.serial
    if not LABEL.fullmatch(label):
        raise ExeatError("--revision takes up to 64 letters, digits, dots, dashes and underscores")
    if not 0 < serial < 2**53:
        raise ExeatError("--serial must be a whole number from 1 to 2^53")
    if not _is_bundle(args.output):
        raise ExeatError("a bundle's name must end in .tar.gz", "policy.rego knows one by that")
    paths = args.rego or load(args.config).policy.rego
    if not paths or any(map(_is_bundle, paths)):
        raise ExeatError("there is no Rego to build", "name its folder: exeat policy build FOLDER")

    bundle = compile_rego(paths, None, guarded_disk(state_home())).released(label, serial)
    try:
        Embedded(bundle, None, TRIAL_SECONDS)
    except LacksBuiltIn as error:
        note(f"warning: {error.reason}, so only a sidecar with policy.opa_url can load this")
    if args.key:
        bundle = bundle.adding(SIGNATURES, signatures(bundle, Disk().read(args.key), args.key))
    _replace(args.output, bundle.pack())
    note(f"wrote {args.output}, {'signed' if args.key else 'unsigned'}, with serial {serial}")
    print(revision_of(bundle))
    return 0


def _is_bundle(path: Path) -> bool:
    return path.name.endswith((".tar.gz", ".tgz"))


def _write_key(path: Path) -> None:
    paths = (path, Path(f"{path}.pub"))
    if taken := next(filter(os.path.lexists, paths), None):
        raise ExeatError(f"{taken} exists", "a key is never overwritten; choose another name")
    for place, pem, mode in zip(paths, new_key(), (0o600, 0o644), strict=True):
        with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(pem)
    note(f"wrote {path}, for --key, and {paths[1]}, for policy.bundle_keys")


def _replace(path: Path, content: bytes) -> None:
    """Whole or not at all, since a sidecar or a web server may be reading it."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as draft:
            draft.write(content)
            draft.flush()
            os.fchmod(draft.fileno(), 0o644)
            os.replace(draft.name, path)
    except OSError as error:
        raise ExeatError(f"can't write {path}: {error.strerror}") from None
