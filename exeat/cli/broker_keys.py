"""Make the keys that a broker's replicas share, or rotate one, and print their ids.

issuer signs chains, journal signs the log, and gateway-ca is what sandboxes behind a gateway
trust. After a rotation the old key's public half stays in the folder, and stays trusted until you
remove it. Never remove a journal's. Copy the whole folder to every replica.
"""

import argparse
from pathlib import Path

from broker.keys import kept_in
from broker.shared_keys import NAMES, SharedKeys
from exeat.cli.options import config_if_any
from exeat.config import Config
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.service import keys
from exeat.terminal import note
from exeat.trust import require_trusted
from policies.errors import ExeatError

EXAMPLES = """\
  exeat broker keys --folder ./broker-keys
  exeat broker keys --rotate issuer
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, one = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    option(
        "--folder", type=Path, metavar="DIR", help="default: service.keys, or the state folder's"
    )
    one("--rotate", choices=NAMES, help="replace this key; running replicas follow")
    one("--adopt", action="store_true", help="make these the fleet's keys, when its own are lost")


def run(args: argparse.Namespace) -> int:
    home = state_home()
    config = None if args.folder and not args.adopt else config_if_any(args)
    folder = args.folder or (config and config.service.keys) or home / "keys"
    if args.rotate and not (folder / f"{args.rotate}.pem").exists():
        raise ExeatError(f"there is no {args.rotate} key in {folder}", "check the folder")
    if made := keys.make_missing(folder):
        note(f"made {', '.join(made)} in {folder}")
    if args.rotate:
        kept = keys.rotate(folder, args.rotate)
        note(f"replaced the {args.rotate} key; the old one stays trusted while {kept} is there")
    with kept_in(home, folder):
        for name, (present, *retired) in SharedKeys(home).fingerprints().items():
            print(f"{name:<11}{present}" + (f"  and {len(retired)} retired" if retired else ""))
        if args.adopt:
            _adopt(config, home)
    return 0


def _adopt(config: Config | None, home: Path) -> None:
    from broker.stores.opening import open_stores

    if config is None:
        raise ExeatError("--adopt needs the broker's configuration", "name it with -c FILE")
    require_trusted(config, home, config.named)
    with open_stores(config.stores, home) as stores:
        changed = keys.agree(SharedKeys(home), stores.papers, adopt=True)
        if changed:
            stores.archive.record("broker_keys", {"keys": changed, "by": launched_by()})
    note(f"these are {'now' if changed else 'already'} the fleet's keys")
