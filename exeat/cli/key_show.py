"""Print public keys: by default, the one with which this machine holds chains.

--issuer gives the key that signs this machine's chains, or a broker's, for another's `issuers:`.
"""

import argparse
import json
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker import keyfiles
from broker.keys import local_key
from exeat.cli.options import add_broker, broker_from, config_if_any
from exeat.home import state_home
from exeat.service.keys import shared_keys

EXAMPLES = """\
  exeat key show
  exeat key show --issuer > laptop.pub
  exeat key show --issuer --format jwks previous.pub > jwks.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("files", nargs="*", type=Path, metavar="FILE", help="a private or a public key")
    option("--issuer", action="store_true", help="this machine's issuer key")
    option("--format", choices=("text", "pem", "jwks"), default="text", type=str.lower)
    option("-c", "--config", type=Path, metavar="FILE", help="that names a broker, or its keys")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    found = [key for path in args.files for key in _public_in(path)]
    if args.issuer:
        found[:0] = _issuers(args)
    elif not args.files:
        found.append(local_key(state_home(), "holder").public_key())
    if args.format == "jwks":
        print(json.dumps(keyfiles.to_jwks(found), indent=2))
        return 0
    for key in found:
        print(
            keyfiles.public_pem(key).strip() if args.format == "pem" else keyfiles.public_text(key)
        )
    return 0


def _issuers(args: argparse.Namespace) -> list[Ed25519PublicKey]:
    if client := broker_from(args):
        return keyfiles.parse_public_keys(client.get("/v1/keys/issuer", bytes), client.url)
    with shared_keys(config_if_any(args), state_home()) as keys:
        return keys.issuers


def _public_in(path: Path) -> list[Ed25519PublicKey]:
    data = keyfiles.read_file(path, "key", keyfiles.MAX_KEY_BYTES)
    if b"PRIVATE KEY" in data:
        return [keyfiles.parse_private_key(data, str(path)).public_key()]
    return keyfiles.parse_public_keys(data, str(path))
