"""Send the audit log to the configuration's `collectors`, each from where it left off.

It exits 1 if a collector failed or rejected a record. Nothing is lost by that: the next run goes on
from the same place. A broker sends its own log, and needs this only to look and to mend.
"""

import argparse
import asyncio
import logging
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, fields, replace

from broker.search.log import Log, open_log
from broker.search.terms import Behind
from broker.stores.interface import Papers
from broker.stores.opening import open_stores
from exeat.auditing import tables
from exeat.cli import listing, options
from exeat.cli.listing import Column
from exeat.config import Config, load
from exeat.home import state_home
from exeat.outlets.delivery import Undelivered
from exeat.outlets.forwarder import Forwarder
from exeat.outlets.places import Bookmark
from exeat.outlets.standing import Standing, standings
from exeat.spelling import suggest
from exeat.terminal import counted, note, printable
from exeat.trust import require_trusted
from policies.errors import ExeatError

EXAMPLES = """\
  exeat audit forward
  exeat audit forward --follow
  exeat audit forward --status
  exeat audit forward siem --resend
"""
TABLE = (
    *map(tables.text_column, ("name", "format", "host")),
    tables.number_column("waiting"),
    Column("LAG", lambda row: f"{row['lag_seconds']:,.0f}s", right=True),
    Column("SET ASIDE", lambda row: f"{row['set_aside']:,}", right=True),
    tables.text_column("problem")._replace(alarming=lambda row: bool(row["problem"])),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="COLLECTOR", help="default: all")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("-f", "--follow", action="store_true", help="go on until it is stopped")
    mode("--status", action="store_true", help="send nothing, and show how far behind each is")
    mode("--resend", action="store_true", help="offer the records that were rejected again")
    mode("--discard", action="store_true", help="give up on the records that were rejected")
    mode("--forget", action="store_true", help="forget its place, so that it would start anew")
    parser.add_argument(
        "--timeout",
        type=options.duration,
        default=60,
        metavar="TIME",
        help="how long to retry a batch, unless following (default: 1m)",
    )
    listing.add_format(parser)
    options.add_broker(parser)


def run(args: argparse.Namespace) -> int:
    if client := options.broker_from(args):
        if not args.status:
            hint = "name `collectors` in the broker's configuration; --status shows how they do"
            raise ExeatError(f"the log is at {client.url}, which sends it by itself", hint)
        return _show(client.get("/v1/collectors", list[Standing]), args)
    config = load(args.config)
    if (args.forget or args.discard) and not args.names:
        raise ExeatError("name the collector", suggest("", config.collectors, "collectors"))
    # It says where the log and a token go, so it must not be a sandbox's work.
    require_trusted(config, state_home(), config.named)
    if not args.forget:
        config = _narrowed(config, args.names)
    with _opened(config) as (log, papers):
        if args.forget or args.discard:
            return _drop(config, papers, args)
        try:
            log.refresh(patience=1)
        except Behind:
            note("indexing the log first")
            log.refresh()
        if args.status:
            return _show(standings(config, log, papers), args)
        logging.basicConfig(format="exeat: %(message)s")
        if args.follow:
            asyncio.run(_follow(config, log, papers))
            return 0
        return asyncio.run(_send(config, log, papers, args))


def _narrowed(config: Config, names: Sequence[str]) -> Config:
    if not config.collectors:
        hint = "add one, as in `collectors: {siem: {url: https://otel.example.com:4318}}`"
        raise ExeatError(f"{config.named} names no collectors", hint)
    for name in names:
        if name not in config.collectors:
            hint = suggest(name, config.collectors, "collectors")
            raise ExeatError(f"{config.named} has no collector {name!r}", hint)
    return replace(config, collectors={n: config.collectors[n] for n in names or config.collectors})


@contextmanager
def _opened(config: Config) -> Iterator[tuple[Log, Papers]]:
    home = state_home()
    with (
        open_stores(config.stores, home) as stores,
        closing(open_log(stores.archive, home, stores.postgres)) as log,
    ):
        yield log, stores.papers


def _show(found: Sequence[Standing], args: argparse.Namespace) -> int:
    rows = (asdict(each) for each in found if each.name in args.names or not args.names)
    names = [field.name for field in fields(Standing)]
    if not listing.write(rows, args.format, names, TABLE) and args.format == "table":
        note("no collectors")
    return 0


def _drop(config: Config, papers: Papers, args: argparse.Namespace) -> int:
    for name in args.names:
        bookmark = Bookmark(papers, config, name)
        if args.forget:
            if not bookmark.forget():
                raise ExeatError(f"no place is kept for {bookmark.key!r}")
            print(f"{printable(name)}: its place is forgotten")
            continue
        aside = bookmark.read().aside
        for batch in aside:
            bookmark.drop_aside(batch)
        print(f"{name}: gave up on {counted(sum(aside.values()), 'record')}")
    return 0


async def _send(config: Config, log: Log, papers: Papers, args: argparse.Namespace) -> int:
    async def send(name: str) -> bool:
        results: Counter[str] = Counter()
        forwarder = Forwarder(
            config, name, log, papers, state_home(), lambda key, n: results.update({key: n})
        )
        try:
            await (forwarder.resend if args.resend else forwarder.once)(args.timeout)
            failure = ""
        except Undelivered as error:
            failure = f"; then stopped, as {error.reason}"
        aside = sum(forwarder.bookmark.read().aside.values())
        kept = f"; {aside:,} set aside" if aside else ""
        print(f"{name}: sent {counted(results['sent'], 'record')}{kept}{failure}", flush=True)
        return not (failure or results["rejected"] or (args.resend and aside))

    return 0 if all(await asyncio.gather(*map(send, config.collectors))) else 1


async def _follow(config: Config, log: Log, papers: Papers) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    note(f"forwarding the log of {config.project} to {', '.join(config.collectors)}")
    async with asyncio.TaskGroup() as group:
        each = (Forwarder(config, name, log, papers, state_home()) for name in config.collectors)
        tasks = [group.create_task(forwarder.follow()) for forwarder in each]
        await stop.wait()
        for task in tasks:
            task.cancel()
