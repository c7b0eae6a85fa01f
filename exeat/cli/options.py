"""Options that several commands share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from exeat.config import Config, load
from exeat.config.model import DEFAULT_FILE
from exeat.home import state_home
from exeat.identity import Identity
from exeat.trust import require_trusted
from policies.errors import ExeatError
from policies.units import parse_duration

if TYPE_CHECKING:
    from exeat.office.client import BrokerClient
    from exeat.office.interface import Office


def add_identity(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--agent", metavar="NAME", help="from the configuration; optional if it has only one"
    )
    either.add_argument("--chain", type=Path, metavar="FILE", help="from `exeat delegate`")
    parser.add_argument(
        "--key",
        type=Path,
        metavar="FILE",
        help="the private key of the chain's holder (default: this machine's)",
    )
    parser.add_argument("--task", metavar="ID", help="a child of the agent with its own account")


def identity_from(args: argparse.Namespace, config: Config) -> Identity:
    return Identity.of(config, args.agent, args.task, args.chain, args.key)


def add_scope(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--project", metavar="NAME", help="in place of the configuration's project")
    either.add_argument(
        "--all-projects", action="store_true", help="the default where there is no configuration"
    )


def scope(args: argparse.Namespace) -> tuple[str | None, Config | None]:
    """The project that a command is about, or None for all, and its configuration if known."""
    if args.project or args.all_projects or not (args.config or os.path.lexists(DEFAULT_FILE)):
        return args.project, None
    try:
        config = load(args.config)
    except ExeatError as error:
        raise ExeatError(error.reason, error.hint or "mend it, or pass --project NAME") from None
    return config.project, config


def add_broker(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--broker", metavar="URL", help="default: EXEAT_BROKER, else the configuration's broker.url"
    )
    parser.add_argument(
        "--broker-ca", type=Path, metavar="FILE", help="its CA; default: EXEAT_BROKER_CA"
    )


def config_if_any(args: argparse.Namespace) -> Config | None:
    path = getattr(args, "config", None)
    return load(path) if path or os.path.lexists(DEFAULT_FILE) else None


def broker_from(args: argparse.Namespace, config: Config | None = None) -> "BrokerClient | None":
    """The broker that a command is to talk to, or None if it is about this machine."""
    url = args.broker or os.environ.get("EXEAT_BROKER")
    if config is None and hasattr(args, "config"):
        try:
            config = config_if_any(args)
        except ExeatError as error:
            # A broken file must not stand in the way of `exeat revoke --project NAME`.
            if not (url or getattr(args, "project", None) or getattr(args, "all_projects", None)):
                hint = "mend it, or pass --project NAME" if hasattr(args, "project") else ""
                raise ExeatError(error.reason, error.hint or hint) from None
    link = config.broker if config else None
    if not (url := url or (link and link.url)):
        return None
    from exeat.office.logins import client_for

    if config and link and link.url.rstrip("/") == url.rstrip("/"):
        require_trusted(config, state_home(), config.named)  # it says where tokens are sent
    return client_for(url, args.broker_ca, link)


@contextmanager
def office_from(args: argparse.Namespace, *, trusted: bool = False) -> Iterator["Office"]:
    """A broker's if one is named, else that of the configuration's stores, else this machine's.

    A command that has `--project` needs no configuration. With `trusted`, the file must be one
    that no sandbox wrote.
    """
    if client := broker_from(args):
        from exeat.office.remote import RemoteOffice

        yield RemoteOffice(client)
        return
    home, config = state_home(), _own_config(args)
    if config and (config.stores.postgres or config.service.keys):
        from exeat.office.premises import own_office

        with own_office(config, home) as office:
            yield office
        return
    from exeat.office.books import HomeBooks
    from exeat.office.local import LocalOffice
    from exeat.service.principal import owner

    if config and trusted:
        require_trusted(config, home, config.named)
    yield LocalOffice(HomeBooks(home), home, config, owner(config))


def required_broker(args: argparse.Namespace) -> "BrokerClient":
    if not (client := broker_from(args)):
        raise ExeatError("no broker is named", "add --broker URL, or set EXEAT_BROKER")
    return client


def project_from(args: argparse.Namespace, office: "Office") -> str | None:
    """None is all."""
    return None if args.all_projects else args.project or office.project


def _own_config(args: argparse.Namespace) -> Config | None:
    if not hasattr(args, "project"):
        return load(args.config)
    if not (args.project or args.all_projects):
        return scope(args)[1]
    with suppress(ExeatError):  # it counts only for where it keeps things
        config = config_if_any(args)
        return config if config and (config.stores.postgres or config.service.keys) else None
    return None


def duration(text: str) -> int:
    try:
        return 0 if text in ("0", "0s") else parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
