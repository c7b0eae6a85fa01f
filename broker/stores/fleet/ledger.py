"""The ledger of a fleet. Nothing is answered before PostgreSQL has committed it."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import orjson

from broker import accounts
from broker.accounts import Account, Budgets, Reading
from broker.approvals import RecordAct
from broker.config import AgentConfig
from broker.interface import Balance
from broker.leases import Cap, Lease, Payer, Renewal, hour_of, periods
from broker.scope import Scope
from broker.stores.errors import BadClaim, Lapsed
from broker.stores.fleet.cells import Cells
from broker.stores.fleet.redis import Redis
from broker.stores.fleet.sheet import (
    USED,
    fields_for,
    leases_in,
    root_of,
    usage_field,
    usage_fields,
)
from broker.stores.fleet.stamps import Hashes, stamp_of, take_turns
from broker.stores.fleet.tables import Tables
from broker.stores.fleet.together import Together
from broker.stores.interface import EVERYTHING, Books, Renewed, Total
from broker.stores.postgres import Connection, Postgres
from broker.stores.presence import SqlWriters
from broker.stores.sql import is_storable
from broker.stores.vetting import MAX_BATCH, Openings, check_batch, check_form, renew_vetted
from policies.budgets import Budget
from policies.errors import Refusal

KEEP_HASH = 3600  # seconds; each hour starts a new one, which sheds old windows and leases
HAND_OVER = 30  # seconds after which a forfeit that was not recorded passes to another replica
AT_ONCE = 500  # leases forfeited, or forfeits handed out

_LEASE = "id, meter, writer, issuer, project, path, hour, spent, ceiling"
_FORFEIT = "id, meter, writer, issuer, project, path"


class FleetLedger:
    def __init__(
        self, postgres: Postgres, redis: Redis, record: RecordAct, clock: Callable[[], float]
    ) -> None:
        self._postgres = postgres
        self._tables = Tables(postgres)
        self._hashes = Hashes(redis, KEEP_HASH)
        self._record = record
        self._clock = clock
        self._recorder = secrets.token_hex(8)
        self._together = Together(self._renew_all, MAX_BATCH)
        self._openings = Openings()
        self.writers = SqlWriters(self._tables, clock)

    def renew(self, writer: str, renewals: Sequence[Renewal]) -> list[Renewed]:
        check_batch(renewals)
        try:
            if not is_storable(writer):
                raise Lapsed
            return self._together.ask([(writer, renewal) for renewal in renewals])
        except Refusal as refusal:
            return [Renewed({}, refusal=refusal) for _ in renewals]

    def balances(self, payer: Payer) -> list[Balance]:
        now, root = self._clock(), root_of(*payer[:3])
        with self._snapshot() as db:
            cells = Cells(db, self._hashes, {root: stamp_of(db, root)})
            cells.load((root, field) for field in usage_fields(payer.path, hour_of(now)))
        return [_reading(cells, now, cap)[0] for cap in payer.caps]

    def accounts(
        self, scope: Scope = EVERYTHING, agents: Mapping[str, AgentConfig] | None = None
    ) -> list[Account]:
        now, budgets = self._clock(), accounts.configured_budgets(scope.project, agents)
        windows = periods(hour_of(now))
        with self._snapshot() as db:
            budgets = _seen_budgets(db, scope) | budgets
            budgets = {key: each for key, each in budgets.items() if scope.covers(*key)}
            cells = Cells(db, self._hashes, {})
            cells.load(
                (root_of(*key), usage_field(key[2], windows[Cap.of(*key, "bytes", budget).per]))
                for key, budget in budgets.items()
            )
        return accounts.accounts_of(budgets, partial(_reading, cells, now), now)

    def top_up(
        self, account: Account, amounts: Mapping[str, int], *, by: str, reason: str = ""
    ) -> None:
        members = accounts.checked_top_up(account, amounts, by, reason)
        self._record("budget_grant", members)  # first: none unrecorded
        root = root_of(account.issuer, account.project, account.agent)
        with self._postgres.transaction() as db, self._changing(db, [root]) as cells:
            cells.load([(root, usage_field(account.agent, account.window))])
            for meter, amount in amounts.items():
                cells.sheets[root].top_up(account.agent, meter, account.window, amount)

    def forfeit(self) -> list[Lease]:
        if ended := self.writers.unsettled():
            self._charge_in_full(ended)
        now = self._clock()
        rows = self._tables.run(
            f"UPDATE ledger_forfeits SET recorder = ?, until = ? WHERE ({_FORFEIT}) IN"
            f" (SELECT {_FORFEIT} FROM ledger_forfeits WHERE recorder = ? OR until < ?"
            f" LIMIT {AT_ONCE} FOR UPDATE SKIP LOCKED) RETURNING {_LEASE}",
            *(self._recorder, now + HAND_OVER, self._recorder, now),
        )
        return [Lease(*row) for row in rows]

    def recorded(self, forfeits: Sequence[Lease]) -> None:
        with self._tables.atomically() as run:
            for lease in forfeits:
                run(f"DELETE FROM ledger_forfeits WHERE ({_FORFEIT}) = (?,?,?,?,?,?)", *lease[:6])

    def books(self, scope: Scope = EVERYTHING, *, windows: bool = False) -> Books:
        books = Books([], [], [])
        kinds = ["total", "month", "day", "hour"] if windows else ["total"]
        with self._snapshot() as db:
            query = "SELECT root, name, value FROM ledger_cells WHERE kind = ANY(%s)"
            for root, name, value in db.execute(query, (kinds,)):
                (issuer, project, _), (path, window) = orjson.loads(root), name.split()
                for meter, figures in orjson.loads(value).items():
                    if figures[USED]:
                        total = Total(issuer, project, path, meter, figures[USED], window)
                        books.totals.append(total)
            query = "SELECT name, value FROM ledger_cells WHERE writer IS NOT NULL"
            for name, value in db.execute(query):
                books.leases.extend(leases_in(name, orjson.loads(value)))
            rows = db.execute(f"SELECT {_LEASE} FROM ledger_forfeits")
            books.forfeits.extend(Lease(*row) for row in rows)
        return books.within(scope)

    def prune(self) -> None:
        self._tables.run(
            "DELETE FROM ledger_cells WHERE ctid = ANY(ARRAY(SELECT ctid FROM ledger_cells"
            " WHERE expires < ? LIMIT 50000 FOR UPDATE SKIP LOCKED))",
            self._clock(),
        )

    @contextmanager
    def _snapshot(self) -> Iterator[Connection]:
        with self._postgres.transaction() as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield db

    @contextmanager
    def _changing(self, db: Connection, roots: Iterable[str]) -> Iterator[Cells]:
        turns = take_turns(db, roots, era=hour_of(self._clock()))
        cells = Cells(db, self._hashes, {root: turn.before for root, turn in turns.items()})
        yield cells
        cells.save(turns)

    def _renew_all(self, asked: list[tuple[str, Renewal]]) -> list[Renewed]:
        answers: dict[int, Renewed] = {}
        sound: dict[int, tuple[str, str, Renewal]] = {}
        with self._postgres.transaction() as db:
            alive = _hold_alive(db, {writer for writer, _ in asked})
            for index, (writer, renewal) in enumerate(asked):
                try:
                    if writer not in alive:
                        raise Lapsed
                    check_form(renewal, self._clock())
                    sound[index] = root_of(*renewal.payer[:3]), writer, renewal
                except (Lapsed, BadClaim) as refusal:
                    answers[index] = Renewed({}, refusal=refusal)
            with self._changing(db, (root for root, _, _ in sound.values())) as cells:
                cells.load(
                    (root, field) for root, _, r in sound.values() for field in fields_for(r)
                )
                _load_leases(cells, [(root, r.lease) for root, _, r in sound.values()])
                new = {w for root, w, r in sound.values() if not cells.sheets[root].tenure(r.lease)}
                held = _held_by(db, new)
                now = self._clock()  # in the turn, so that buckets see time in order
                for index, (root, writer, renewal) in sound.items():
                    sheet = cells.sheets[root]
                    try:
                        if not (known := sheet.tenure(renewal.lease)):
                            self._openings.check(writer, held[writer], now)
                            held[writer] += 1
                        answers[index], tenure = renew_vetted(sheet, writer, renewal, known, now)
                        sheet.set_tenure(renewal.lease, tenure)
                    except BadClaim as refusal:
                        answers[index] = Renewed({}, refusal=refusal)
        return [answers[index] for index in range(len(asked))]

    def _charge_in_full(self, writers: list[str]) -> None:
        """They can open no more leases. A replica that comes second finds these ones closed."""
        with self._postgres.transaction() as db:
            query = f"SELECT root, name FROM ledger_cells WHERE writer = ANY(%s) LIMIT {AT_ONCE}"
            found = [(root, name) for root, name in db.execute(query, (writers,))]
            with self._changing(db, (root for root, _ in found)) as cells:
                forfeits = _load_leases(cells, found)
                for lease in forfeits:
                    sheet = cells.sheets[root_of(lease.issuer, lease.project, lease.path)]
                    sheet.charge(lease, lease.ceiling - lease.spent)
                    sheet.drop(lease)
                for root, name in found:
                    if tenure := cells.sheets[root].tenure(name):
                        cells.sheets[root].set_tenure(name, tenure._replace(closed=self._clock()))
            query = f"INSERT INTO ledger_forfeits ({_LEASE}) VALUES ({','.join(['%s'] * 9)})"
            db.cursor().executemany(query, forfeits)
        if len(found) < AT_ONCE:
            self.writers.settled(writers)


def _hold_alive(db: Connection, writers: set[str]) -> set[str]:
    """None of those returned can lapse before this transaction ends, so no lease escapes."""
    query = (
        "SELECT id FROM writers WHERE id = ANY(%s) AND state = 'alive' ORDER BY id FOR KEY SHARE"
    )
    return {writer for (writer,) in db.execute(query, (list(writers),))}


def _held_by(db: Connection, writers: set[str]) -> Counter[str]:
    """How many leases each has open."""
    query = "SELECT writer, count(*) FROM ledger_cells WHERE writer = ANY(%s) GROUP BY writer"
    return Counter(dict(db.execute(query, (list(writers),)).fetchall()) if writers else {})


def _load_leases(cells: Cells, keys: Sequence[tuple[str, str]]) -> list[Lease]:
    """By root and id, with the windows in which they were reserved."""
    cells.load((root, f"lease {name}") for root, name in keys)
    held = [
        (root, lease)
        for root, name in keys
        for lease in leases_in(name, cells.sheets[root].cells[f"lease {name}"])
    ]
    places = {(root, lease.path, lease.hour) for root, lease in held}
    cells.load((root, field) for root, path, hour in places for field in usage_fields(path, hour))
    return [lease for _, lease in held]


def _seen_budgets(db: Connection, scope: Scope) -> Budgets:
    budgets: Budgets = {}
    query = "SELECT root, name, value FROM ledger_cells WHERE kind = 'account'"
    for root, path, value in db.execute(query):
        (issuer, project, _), cell = orjson.loads(root), orjson.loads(value)
        if "budget" in cell and scope.covers(issuer, project, path):
            budget = cell["budget"]
            budgets[issuer, project, path] = Budget.model_validate_json(budget) if budget else None
    return budgets


def _reading(cells: Cells, now: float, cap: Cap) -> Reading:
    sheet, hour = cells.sheets[root_of(*cap.key[:3])], hour_of(now)
    return accounts.balance_of(cap, *sheet.usage(cap, hour), now), sheet.reserved(cap, hour)
