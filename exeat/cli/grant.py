"""Top up an agent's budget for its present window. Running sidecars honour it at once.

The top-up is recorded in the audit log. It raises this account's caps only: ancestors' still bind.
"""

import argparse
from collections.abc import Callable

from exeat.cli.options import add_broker, office_from
from exeat.office.terms import TopUp
from exeat.terminal import note
from policies.budgets import METERS, SCALE, format_amount, parse_count, parse_quantity
from policies.errors import ExeatError
from policies.units import parse_size

EXAMPLES = """\
  exeat budget grant --agent lead --bytes 200MB --reason "large checkout"
  exeat budget grant --agent reviewer --task PROJ-42 --bytes-sent 1MB --requests 500
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--agent", required=True, metavar="NAME", help="or a path, as `exeat budget` shows it")
    option("--task", metavar="ID", help="the account of this task of the agent's")
    option("--bytes", type=_argument(parse_size), metavar="SIZE", help="in both directions")
    option("--bytes-sent", type=_argument(parse_size), metavar="SIZE")
    option("--requests", type=_argument(parse_count), metavar="N")
    option("--cpu-seconds", type=_argument(_compute), metavar="N")
    option("--memory-hours", type=_argument(_compute), metavar="N", help="GB held for an hour")
    option("--cost", type=_argument(_compute), metavar="N", help="at the configuration's prices")
    option("--reason", default="", metavar="TEXT", help="for the audit log")
    option("--project", metavar="NAME", help="in place of the configuration's project")
    option("--issuer", metavar="NAME", help="where several have an account of this name")
    add_broker(parser)
    parser.set_defaults(all_projects=False)


def run(args: argparse.Namespace) -> int:
    amounts = {meter: getattr(args, meter) for meter in METERS if getattr(args, meter) is not None}
    if not amounts:
        raise ExeatError("no amount was given", "add --bytes, --requests, --cpu-seconds or another")
    named = {key: getattr(args, key) for key in ("agent", "task", "issuer", "project", "reason")}
    with office_from(args) as office:
        done = office.top_up(TopUp(amounts=amounts, **named))
    account = done.account

    until = f" until {account.resets[:16].replace('T', ' ')} UTC" if account.resets else ""
    for meter, amount in amounts.items():
        balance = account.balance(meter)
        left = max(0, (balance.limit or 0) + amount - balance.used)
        more, now = format_amount(meter, amount), format_amount(meter, left)
        print(f"Granted {account.agent} another {more}{until}; it has {now} left.")
        for other in done.above:
            if (less := other.balance(meter).left) is not None and less < left:
                note(f"{other.agent} has only {format_amount(meter, less)} left, which also binds")
    return 0


def _compute(text: str) -> int:
    return round(parse_quantity(text) * SCALE)


def _argument(parse: Callable[[str], int]) -> Callable[[str], int]:
    def argument(text: str) -> int:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return argument
