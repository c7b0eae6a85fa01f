"""Sign in to a broker through its identity provider, or keep a token for it.

The sign-in is kept in the state folder, for you alone to read, and is renewed as long as the
provider allows. It is sent to that broker only. EXEAT_TOKEN, if set, is used in its place.
"""

import argparse
import getpass
import os
import sys
import webbrowser
from pathlib import Path

from exeat.cli.options import add_broker, required_broker
from exeat.config.access import EVERY
from exeat.office import logins, signing_in
from exeat.office.client import BrokerClient
from exeat.office.provider import Provider
from exeat.office.terms import Me, SignIn
from exeat.service.errors import Forbidden, Unauthenticated
from exeat.terminal import note, printable
from policies.errors import ExeatError

EXAMPLES = """\
  exeat login --broker https://broker.internal:8443
  cat ops.token | exeat login --broker https://broker.internal:8443 --with-token
  exeat login --status
  exeat login --logout
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, one = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    one("--flow", choices=("device", "browser"), help="default: device, if the provider has it")
    one("--with-token", action="store_true", help="read an API token from standard input")
    one("--status", action="store_true", help="only say who you are to the broker")
    one("--logout", action="store_true", help="forget the sign-in")
    option("--port", type=int, default=0, metavar="N", help="on loopback, for --flow browser")
    option("--provider-ca", type=Path, metavar="FILE", help="the identity provider's CA")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    client = required_broker(args)
    if args.logout:
        print(
            "Signed out of" if logins.forget(client.url) else "Not signed in to", f"{client.url}."
        )
        return 0
    if args.status:
        print(_in_words(client.get("/v1/me", Me), client.url))
        return 0
    ca_file = client.ca_file.absolute() if client.ca_file else None
    if args.with_token:
        token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.read(2**15)
        login = logins.Login(broker=client.url, token=token.strip(), ca_file=ca_file)
    else:
        login = _through_provider(args, client, ca_file)
    try:
        me = BrokerClient(client.url, login.token, ca_file).get("/v1/me", Me)
    except Forbidden as error:
        name = error.reason.partition(" may not")[0]
        raise ExeatError(f"{name} has no role at {client.url}", "ask an admin for one") from None
    except Unauthenticated as error:
        raise ExeatError(error.reason) from None
    if me.kind == "sidecar":
        raise ExeatError(f"{me.name} is a sidecar's", "name it in that sidecar's broker.token")
    logins.keep(login)
    print(_in_words(me, client.url))
    if os.environ.get("EXEAT_TOKEN"):
        note("EXEAT_TOKEN is set, and commands will use that instead")
    return 0


def _through_provider(
    args: argparse.Namespace, client: BrokerClient, ca_file: Path | None
) -> logins.Login:
    if not 0 <= args.port < 2**16:
        raise ExeatError("--port is from 1 to 65535")
    where = BrokerClient(client.url, ca_file=ca_file).get("/v1/sign-in", SignIn)
    trusted = args.provider_ca.absolute() if args.provider_ca else None
    provider, scope = Provider(where.issuer, where.client_id, trusted), " ".join(where.scopes)
    offered = "device" if "device_authorization_endpoint" in provider.metadata else "browser"
    if (args.flow or offered) == "device":
        tokens = signing_in.by_device(provider, scope, _show_code)
    else:
        tokens = signing_in.by_browser(provider, scope, args.port, _open)
    return signing_in.login_from(tokens, client.url, ca_file, provider)


def _show_code(page: str, code: str) -> None:
    note(f"open {page} and confirm the code {code}")


def _open(page: str) -> None:
    note(f"sign in at {page}")
    if sys.stderr.isatty():
        webbrowser.open(page)


def _in_words(me: Me, url: str) -> str:
    roles = (
        f"{role} of {'every team' if EVERY in teams else ', '.join(teams)}"
        for role, teams in me.roles.items()
    )
    return printable(f"Signed in to {url} as {me.name}: {'; '.join(roles) or 'a sidecar'}.")
