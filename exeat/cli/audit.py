"""List the recorded requests, one row each, oldest first; or total them.

It is about the configuration's project where there is a configuration, and all projects otherwise.
A filter that is given twice takes either value. `exeat audit verify` proves that the log is whole.
"""

import argparse
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, islice

from broker.audit import AUDIT_FIELDS
from broker.search.log import Log
from broker.search.terms import ACT_FIELDS, MAX_PAGE, MEASURES, TOTAL_FIELDS, Filter, Page, Row
from broker.search.totals import KEYS, key_names
from exeat.auditing import tables
from exeat.auditing.asking import Asked, add_source, add_window, asked, window
from exeat.cli import listing
from exeat.cli.listing import Column
from exeat.home import state_home
from exeat.outlets import ocsf_listing
from exeat.spelling import suggest
from exeat.terminal import counted, note
from policies.errors import Code, ExeatError

EXAMPLES = """\
  exeat audit --since 1h
  exeat audit --secret github --since 7d --group-by agent,launched_by
  exeat audit --group-by agent,host --limit 10
  exeat audit --decision deny --follow
  exeat audit --acts revoke approve --since 2026-03-01
  exeat audit --shadow
  exeat audit --all-projects --format csv > requests.csv
  exeat audit --since yesterday --format ocsf
"""
FOLLOW_FROM = 10  # rows
FOLLOW_EVERY = 0.25  # seconds

_FILTERS = {
    "agent": ("NAME", "a name or a path, with its tasks and sub-agents"),
    "task": ("ID", "as given to --task"),
    "host": ("HOST", "api.github.com, *.github.com or HOST:PORT"),
    "secret": ("NAME", "that was swapped in"),
    "decision": ("allow|deny", "whether it was let out"),
    "code": ("CODE", "why it was refused or cut off, such as budget_spent"),
    "sandbox": ("ID", "that it came from"),
    "launched_by": ("WHO", "the user or service account that started the agent"),
    "method": ("METHOD", "GET, POST, ..."),
    "path": ("TEXT", "that the path contains"),
}
_WITH_NO_COMMA = ("agent", "host", "secret", "decision", "code", "method")

type _Pager = Callable[..., Page]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_window(parser)
    for name, (metavar, text) in _FILTERS.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    parser.add_argument("--no-descendants", action="store_true", help="only --agent itself")
    parser.add_argument(
        "-n", "--limit", type=_count, metavar="N", help="the newest N rows, or the first N totals"
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on, showing each request as it ends"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--group-by",
        action="append",
        metavar="KEYS",
        help=f"totals by {', '.join(KEYS)} or a span such as 15m; with commas between",
    )
    instead.add_argument(
        "--acts",
        nargs="*",
        metavar="KIND",
        help="revocations, approvals, top-ups, pushes, prunes and the like, in place of requests",
    )
    instead.add_argument(
        "--shadow",
        action="store_true",
        help="only the requests that were allowed, and that the shadow policy would have refused",
    )
    parser.add_argument(
        "--sort", choices=MEASURES, help="totals with the most of this first (default: bytes_sent)"
    )
    ocsf_listing.add_format(parser)


def run(args: argparse.Namespace) -> int:
    if args.group_by and args.follow:
        raise ExeatError("totals can't be followed", "leave out --follow or --group-by")
    if args.group_by and args.format == "ocsf":
        raise ExeatError("OCSF has no class for totals", "leave out --group-by, or use jsonl")
    if args.sort and not args.group_by:
        raise ExeatError("--sort is for totals", "add --group-by; requests are in order of time")
    where = _filter(args)
    with asked(args) as source:
        if args.group_by:
            listed = _total(source, where, args)
        elif args.acts is not None:
            listed = _list_acts(source, where, args)
        elif args.shadow:
            _list_shadowed(source, where, args)
            return 0
        else:
            listed = _write(_requests(source, where, args, args.limit), source, args)
        if not listed and args.format == "table":
            note(_nothing(source, where, "requests" if args.acts is None else "acts"))
    return 0


def _filter(args: argparse.Namespace) -> Filter:
    given = {name: tuple(getattr(args, name)) for name in _FILTERS}
    given |= {name: _split(given[name]) for name in _WITH_NO_COMMA}
    for name in ("decision", "code"):
        given[name] = tuple(value.lower() for value in given[name])
    for code in given["code"]:
        if code not in Code:
            raise ExeatError(f"{code!r} is not a code", suggest(code, list(Code), "codes"))
    since, until = window(args)
    return Filter(since=since, until=until, descendants=not args.no_descendants, **given)


def _write(
    batches: Iterable[Sequence[Row]], source: Asked, args: argparse.Namespace, *more: Column
) -> int:
    """Every listing of requests ends here, in each format."""
    if args.format == "ocsf":
        return ocsf_listing.write("requests", batches)
    *first, last = _with_project(tables.REQUESTS, source)
    return listing.write_batches(batches, args.format, AUDIT_FIELDS, (*first, *more, last))


def _requests(
    source: Asked, where: Filter, args: argparse.Namespace, limit: int | None
) -> Iterable[Sequence[Row]]:
    log, scope = source.log, source.scope
    pager = partial(log.page, scope, where)
    if args.follow:
        follower = partial(log.follow, scope, where)
        return _followed(source, pager, follower, "decision_id", where, limit)
    return batched(_newest(pager, limit) if limit else log.rows(scope, where), 1000)


def _list_acts(source: Asked, where: Filter, args: argparse.Namespace) -> int:
    log, about = source.log, (source.scope, where, _split(args.acts))
    pager, table = partial(log.acts, *about), _with_project(tables.ACTS, source)
    batches: Iterable[Sequence[Row]]
    if args.follow:
        batches = _followed(
            source, pager, partial(log.follow_acts, *about), "id", where, args.limit
        )
    else:
        rows = _newest(pager, args.limit) if args.limit else _paged(pager, MAX_PAGE, False)
        batches = batched(rows, 1000)
    if args.format == "ocsf":
        return ocsf_listing.write("acts", batches)
    return listing.write_batches(batches, args.format, ACT_FIELDS, table)


def _total(source: Asked, where: Filter, args: argparse.Namespace) -> int:
    by = [key.lower().replace("-", "_") for key in _split(args.group_by)]
    keys = key_names(by)
    rows = source.log.totals(source.scope, where, by, sort=args.sort, limit=args.limit)
    return listing.write(rows, args.format, (*keys, *TOTAL_FIELDS), tables.totals(keys))


def _list_shadowed(source: Asked, where: Filter, args: argparse.Namespace) -> None:
    verdicts: Counter[str] = Counter()

    def refused(row: Row) -> bool:
        if row["decision"] != "allow" or not (remark := tables.shadow_of(row)):
            return False
        verdicts[verdict := str(remark.get("decision"))] += 1
        return verdict in ("deny", "error")  # enforced, an error is a 503

    batches: Iterable[Sequence[Row]] = (
        list(filter(refused, batch)) for batch in _requests(source, where, args, None)
    )
    if args.limit and not args.follow:
        batches = [deque((row for batch in batches for row in batch), args.limit)]
    _write(batches, source, args, tables.SHADOW)
    if not verdicts:
        note("no allowed request was put to a shadow policy; policy.shadow names one")
        return
    note(
        f"of {counted(verdicts.total(), 'allowed request')}, the shadow would have refused "
        f"{verdicts['deny'] + verdicts['error']:,} and held {verdicts['ask']:,}; "
        f"it gave no answer for {verdicts['unknown']:,}"
    )


def _followed(
    source: Asked, pager: _Pager, follower: _Pager, key: str, where: Filter, limit: int | None
) -> Iterator[Sequence[Row]]:
    """After the last few; or with --since and no limit, after all since then."""
    cursor, shown = None, set()
    if limit or where.since is None:
        cursor = source.log.end()
        past = [row for row in _newest(pager, limit or FOLLOW_FROM) if row.get("outcome") != "open"]
        shown = {row[key] for row in past}
        yield past
    while True:
        page = follower(cursor=cursor, limit=1000)
        if page.restarted:
            note("the index was built anew, so some rows may have been passed over")
            cursor = source.log.end()
            continue
        cursor = page.cursor
        yield [row for row in page.rows if row[key] not in shown]
        if not page.rows:
            time.sleep(FOLLOW_EVERY)
            source.log.refresh()


def _newest(pager: _Pager, limit: int) -> list[Row]:
    return list(islice(_paged(pager, min(limit, MAX_PAGE), True), limit))[::-1]


def _paged(pager: _Pager, size: int, newest_first: bool) -> Iterator[Row]:
    cursor = None
    while True:
        page = pager(limit=size, cursor=cursor, newest_first=newest_first)
        yield from page.rows
        if not (cursor := page.cursor):
            return


def _with_project(table: Sequence[Column], source: Asked) -> Sequence[Column]:
    mixed = source.scope.project is None and isinstance(source.log, Log)
    return (table[0], tables.text_column("project"), *table[1:]) if mixed else table


def _nothing(source: Asked, where: Filter, what: str) -> str:
    if where != Filter() or what == "acts":
        return f"no {what} match"
    if project := source.scope.project:
        return f"no requests are recorded for {project}; --all-projects shows other projects"
    if isinstance(source.log, Log):
        return f"no requests are recorded in {state_home()}; `exeat run` records each one"
    return "no requests are recorded for the teams that you may audit"


def _split(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(part.strip() for value in values for part in value.split(","))


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 100_000):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 100000")
    return int(text)
