"""A pool of connections to PostgreSQL, and versioned migrations. Blocking, and thread-safe."""

import logging
import math
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from broker.database import NewerFormat
from broker.stores.config import PostgresConfig, read_password
from broker.stores.errors import Unavailable
from policies.errors import Code, ExeatError

WAIT_SECONDS = 3  # for a connection
SILENT_SECONDS = 20.0  # for an answer: longer than the server lets a statement run
_MIGRATING = 0x6578656174  # the advisory lock: "exeat"
_LINK = {
    "application_name": "exeat",
    "connect_timeout": WAIT_SECONDS,
    "tcp_user_timeout": 5000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
# A replica that hangs must not keep its locks, and a commit must mean that it is on the disk.
_SESSION = """
    SET statement_timeout = '15s'; SET lock_timeout = '5s';
    SET idle_in_transaction_session_timeout = '10s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_OUTAGES = (
    psycopg.OperationalError,
    psycopg.InterfaceError,
    psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.IdleInTransactionSessionTimeout,
)

log = logging.getLogger(__name__)


class _Silent(psycopg.OperationalError):
    pass


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A frozen server keeps no time-out of its own, and its kernel still answers TCP's probes."""

    patience = SILENT_SECONDS
    """Raise it along with `statement_timeout`. It holds until the connection is given back."""

    def wait[T](self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        try:
            return super().wait(_within(self.patience, gen), *args, **options)
        except _Silent:
            self.close()  # the answer may yet come, and would be taken for the next one
            raise


class Postgres:
    """An outage or a time-out raises `Unavailable` with `code`. Other errors are psycopg's."""

    def __init__(self, config: PostgresConfig) -> None:
        try:
            settings: dict[str, Any] = _LINK | conninfo_to_dict(config.url)
            if password := read_password(config.password, "PostgreSQL"):
                settings["password"] = password
            if config.ca_file:
                settings |= {"sslmode": "verify-full", "sslrootcert": str(config.ca_file)}
            psycopg.connect(**settings).close()  # the pool would only say that it timed out
        except psycopg.Error as error:
            reason = f"cannot connect to PostgreSQL: {_first_line(error)}"
            raise ExeatError(reason, "check stores.postgres, and that the server runs") from None
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            connection_class=Connection,
            kwargs=settings | {"autocommit": True},
            min_size=1,
            max_size=config.connections,
            timeout=WAIT_SECONDS,
            reconnect_timeout=1,  # or its pauses grow to minutes; the next caller tries again
            configure=_configure,
            open=True,
        )

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def connection(self, code: Code = Code.LEDGER_FAILED) -> Iterator[Connection]:
        """Each statement commits by itself."""
        try:
            db = self._take()
            db.patience = SILENT_SECONDS
            try:
                yield db
            except psycopg.errors.ReadOnlySqlTransaction:
                db.close()  # it leads to what has become a standby
                raise
            finally:
                self._pool.putconn(db)
        except _OUTAGES as error:
            log.warning("PostgreSQL failed: %s", _first_line(error))
            raise Unavailable("PostgreSQL", _cause(error), code) from error

    @contextmanager
    def transaction(self, code: Code = Code.LEDGER_FAILED) -> Iterator[Connection]:
        """Commits on leaving, unless by an exception."""
        with self.connection(code) as db, db.transaction():
            yield db

    def migrate(self, component: str, steps: Sequence[str]) -> None:
        """Run the steps that `component` has not had, all or none. Replicas take turns."""
        try:
            with self.transaction() as db:
                db.execute("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0")
                db.patience = math.inf
                db.execute("SELECT pg_advisory_xact_lock(%s)", (_MIGRATING,))
                db.execute(
                    "CREATE TABLE IF NOT EXISTS migrations"
                    " (component text PRIMARY KEY, version integer NOT NULL)"
                )
                query = "SELECT version FROM migrations WHERE component = %s"
                (done,) = db.execute(query, (component,)).fetchone() or (0,)
                if done > len(steps):
                    raise NewerFormat(f"the schema of {component} in PostgreSQL", done, len(steps))
                for step in steps[done:]:
                    db.execute(step.encode())
                db.execute(
                    "INSERT INTO migrations VALUES (%s, %s)"
                    " ON CONFLICT (component) DO UPDATE SET version = excluded.version",
                    (component, len(steps)),
                )
        except psycopg.Error as error:
            reason = f"cannot make the tables of {component} in PostgreSQL: {_first_line(error)}"
            raise ExeatError(reason, "give exeat a database of its own, which it owns") from error

    def _take(self) -> Connection:
        """An idle connection with something to read was ended by the server, as at a restart."""
        while True:
            db = self._pool.getconn()
            watch = select.poll()
            watch.register(db.fileno(), select.POLLIN)
            if not watch.poll(0):
                return db
            db.close()
            self._pool.putconn(db)


def _within[T](seconds: float, steps: PQGen[T]) -> PQGen[T]:
    """psycopg resumes it several times a second, whether or not anything has come."""
    deadline = time.monotonic() + seconds
    try:
        awaited = next(steps)
        while True:
            ready = yield awaited
            if not ready and time.monotonic() > deadline:
                raise _Silent(f"no answer within {seconds:g} s")
            awaited = steps.send(ready)
    except StopIteration as done:
        result: T = done.value
        return result


def _configure(db: Connection) -> None:
    db.execute(_SESSION)


def _first_line(error: psycopg.Error) -> str:
    return str(error).strip().partition("\n")[0]


def _cause(error: psycopg.Error) -> str:
    """For agents too, so it names no host."""
    if isinstance(error, PoolTimeout):
        return f"no connection within {WAIT_SECONDS} s"
    if isinstance(error, _Silent):
        return str(error)
    return error.diag.message_primary or "the connection was lost"
