"""Top up an agent's budget for its present window. Running sidecars honour it at once.

The top-up is recorded in the audit log. It raises this account's caps only: ancestors' still bind.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from broker.accounts import Account, list_accounts, top_up
from exeat.cli.options import scope
from exeat.config.model import default_project
from exeat.home import state_home
from exeat.launcher import launched_by
from exeat.spelling import suggest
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
    parser.set_defaults(all_projects=False)


def run(args: argparse.Namespace) -> int:
    amounts = {meter: getattr(args, meter) for meter in METERS if getattr(args, meter) is not None}
    if not amounts:
        raise ExeatError("no amount was given", "add --bytes, --requests, --cpu-seconds or another")
    project, config = scope(args)
    project, home = project or default_project(Path.cwd()), state_home()
    agents = config.agents if config else {}
    accounts = [
        each for each in list_accounts(home, project, agents) if args.issuer in (None, each.issuer)
    ]
    name = config.agent_path(args.agent) if config and args.agent in agents else args.agent
    account = _find(accounts, f"{name}/{args.task}" if args.task else name, project)
    top_up(home, account, amounts, by=launched_by(), reason=args.reason)

    until = f" until {account.resets[:16].replace('T', ' ')} UTC" if account.resets else ""
    for meter, amount in amounts.items():
        balance = account.balance(meter)
        left = max(0, (balance.limit or 0) + amount - balance.used)
        more, now = format_amount(meter, amount), format_amount(meter, left)
        print(f"Granted {account.agent} another {more}{until}; it has {now} left.")
        for other in accounts:
            above = other.issuer == account.issuer and account.agent.startswith(f"{other.agent}/")
            if above and (less := other.balance(meter).left) is not None and less < left:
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


def _find(accounts: Sequence[Account], name: str, project: str) -> Account:
    matches = [each for each in accounts if each.agent == name]
    matches = matches or [each for each in accounts if each.agent.endswith(f"/{name}")]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f"{each.agent} of {each.issuer}" for each in matches[:5])
        raise ExeatError(f"{name} could be {choices}", "give the whole path, or --issuer")
    hint = "`exeat budget --all-projects` lists projects and agents; pass one with --project"
    if accounts:
        hint = suggest(name, [each.agent for each in accounts], "accounts")
    raise ExeatError(f"the project {project} has no account {name!r}", hint)
