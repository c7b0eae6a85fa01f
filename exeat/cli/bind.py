"""Give an agent to a sidecar that was started with `exeat serve --unbound`.

It returns once the sidecar serves that agent, and has written its env file again. With a broker
you must be a launcher of the agent's team, and the sidecar's identity must be allowed the agent.
"""

import argparse
import asyncio
import re
from contextlib import closing

from broker.chains import LOCAL_ISSUER
from exeat.cli.options import add_broker, broker_from
from exeat.config import load
from exeat.fleet.vacancies import PATIENCE, Vacancies, Wish
from exeat.home import state_home
from exeat.launcher import launched_by
from policies.errors import ExeatError
from policies.model import NAME_PATTERN

EXAMPLES = """\
  exeat bind warm-7 --agent reviewer
  exeat bind warm-8 --agent lead --task PROJ-42 --broker https://exeat.example.com
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sandbox", metavar="SANDBOX", help="the name that the sidecar waits by")
    parser.add_argument("--agent", metavar="NAME", required=True, help="from the configuration")
    parser.add_argument("--task", metavar="ID", help="a child of the agent with its own account")
    add_broker(parser)


def run(args: argparse.Namespace) -> int:
    for what in ("sandbox", "agent", "task"):
        if (name := getattr(args, what)) is not None and not re.fullmatch(NAME_PATTERN, name):
            hint = "use up to 64 letters, digits, dots, hyphens and underscores"
            raise ExeatError(f"{name[:80]!r} is not the name of any {what}", hint)
    wish = Wish(sandbox=args.sandbox, agent=args.agent, task=args.task)
    if client := broker_from(args):
        path = client.call("POST", "/v1/bindings", str, body=wish, timeout=PATIENCE + 10)
    else:
        path = _bind_here(args, wish)
    print(f"{wish.sandbox} now serves {path}")
    return 0


def _bind_here(args: argparse.Namespace, wish: Wish) -> str:
    from broker.stores.config import StoresConfig
    from broker.stores.opening import open_stores

    config, by = load(args.config), launched_by()
    path = wish.path(config.agent_path(config.choose_agent(wish.agent)))
    about = {"issuer": LOCAL_ISSUER, "project": config.project, "agent": path}
    with closing(open_stores(StoresConfig(), state_home())) as stores:

        def record(sidecar: str) -> None:
            stores.archive.record("bind_order", about | {"sandbox": wish.sandbox, "by": by})

        asyncio.run(Vacancies(stores).fill(wish, config.project, path, by, record))
    return path
