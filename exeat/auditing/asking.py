"""The options that say which log is asked and about when, and the log that they lead to."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from broker.scope import Scope
from broker.search.log import Log, open_log
from exeat.auditing.local import flaws_error, local_log, usable
from exeat.auditing.times import in_utc, span
from exeat.cli import options
from exeat.home import state_home
from exeat.terminal import note
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.stores.opening import Stores
    from exeat.auditing.remote import RemoteLog

QUIET_SECONDS = 0.5  # of work before its progress is shown


class Asked(NamedTuple):
    log: "Log | RemoteLog"
    scope: Scope
    stores: "Stores | None" = None  # a fleet's, if the configuration is its broker's
    home: Path | None = None  # or else the state folder, if it is this machine's


def add_source(parser: argparse.ArgumentParser) -> None:
    options.add_scope(parser)
    options.add_broker(parser)


def add_window(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        metavar="TIME",
        help="7d, yesterday, 2026-03-01, '1 March 14:30'; in UTC, unless a zone or `local` follows",
    )
    parser.add_argument("--until", metavar="TIME", help="the same; a day is taken in whole")


def window(args: argparse.Namespace) -> tuple[float | None, float | None]:
    """Above a table, it says how the times were understood."""
    since, until = span(args.since, args.until)
    ends = [f"{w} {in_utc(t)}" for w, t in (("from", since), ("until", until)) if t is not None]
    if ends and args.format == "table":
        note(" ".join(ends))
    return since, until


@contextmanager
def asked(args: argparse.Namespace, anew: bool = False) -> Iterator[Asked]:
    """The log, up to date. Records that could not be read are reported after the answer."""
    with ExitStack() as stack:
        found = _open(args, stack)
        if anew:
            found.log.discard()
        with _Progress() as progress:
            found.log.refresh(progress if sys.stderr.isatty() else None)
        yield found
        if flaws := found.log.flaws(found.scope):
            sys.stdout.flush()
            if found.home:
                raise flaws_error(flaws)
            note(f"warning: {flaws_error(flaws)}")  # or one bad sidecar could fail every command


def _open(args: argparse.Namespace, stack: ExitStack) -> Asked:
    project, config = options.scope(args)
    if client := options.broker_from(args, config):
        from exeat.auditing.remote import RemoteLog

        return Asked(RemoteLog(client), Scope(args.project))
    home = state_home()
    with suppress(ExeatError):  # beside --project, a file counts only for where the log is kept
        config = config or options.config_if_any(args)
    if config and config.stores.postgres:
        from broker.stores.opening import open_stores

        stores = stack.enter_context(open_stores(config.stores, home))
        return Asked(open_log(stores.archive, home, stores.postgres), Scope(project), stores)
    home = stack.enter_context(usable(home))
    return Asked(stack.enter_context(local_log(home)), Scope(project), home=home)


class _Progress:
    """One line on a terminal, which is gone once the work is done."""

    def __enter__(self) -> "_Progress":
        self._due, self._shown = time.monotonic() + QUIET_SECONDS, False
        return self

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            self._due, self._shown = time.monotonic() + 0.1, True
            far = f": {done:,} of {total:,} records ({100 * done // total}%)" if total else ""
            print(f"\r\x1b[Kexeat: indexing the log{far}", end="", file=sys.stderr, flush=True)

    def __exit__(self, *_: object) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
