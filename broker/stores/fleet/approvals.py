"""A fleet's held requests. They are in Redis alone, since PostgreSQL's log would keep a body.

If Redis loses or goes back on any change, all are withdrawn, so no old yes comes back.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import orjson

from broker.acts import checked_reason
from broker.approvals import (
    MAX_PERIOD,
    Answer,
    Case,
    RecordAct,
    check_period,
    check_room,
    check_same,
    gone,
    storable,
)
from broker.interface import Approval
from broker.stores.answering import Answering
from broker.stores.errors import Unavailable
from broker.stores.fleet.redis import Redis
from broker.stores.fleet.stamps import Hashes, key_of, stamp_of, take_turns
from broker.stores.interface import Events
from broker.stores.postgres import WAIT_SECONDS, Connection, Postgres
from policies.errors import Code, Refusal

NAME = "approvals"
MAX_CASES = 10_000
LINGER = 300  # seconds after its deadline for which a case waits to be closed
FAILED = Code.APPROVALS_FAILED

type _Cases = dict[str, Case]  # by id, and without their bodies


class FleetApprovals(Answering):
    def __init__(
        self,
        postgres: Postgres,
        redis: Redis,
        events: Events,
        record: RecordAct,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(events, record, clock)
        self._postgres = postgres
        self._redis = redis
        self._hashes = Hashes(redis, MAX_PERIOD + LINGER, FAILED)
        self._turn = threading.Lock()
        self._known: tuple[str, _Cases] = "", {}  # as they are at that stamp

    def unanswered(self, writer: str) -> set[str]:
        return {c.id for c in self._read().values() if (c.writer, c.state) == (writer, "pending")}

    def close(self, writer: str, case_id: str) -> Answer | None:
        with self._changing() as cases:
            case = cases.get(case_id)
            if case is None or case.writer != writer:
                return None
            if case.until:
                cases[case_id] = replace(case, writer="")
            else:
                del cases[case_id]
        return case.answered()

    def tidy(self, writer: str = "", holding: Sequence[str] = ()) -> None:
        if stale := self._unheld(self._read(), writer, holding):
            with self._changing() as cases:
                for case in stale:
                    if cases.get(case.id) == case:
                        del cases[case.id]

    def end(self, issuer: str, project: str, *, path: str = "", link: str = "") -> None:
        with self._changing() as cases:
            for case in list(cases.values()):
                if case.until and case.is_under(issuer, project, path, link):
                    del cases[case.id]

    def _file(self, case: Case, max_pending: int) -> Answer | None:
        with self._changing() as cases:
            if case.id in cases:
                check_same(cases[case.id], case)
                return None
            for each in cases.values():
                if each.kind == case.kind and each.until > case.time:
                    return Answer(True, Approval(each.id, each.answered_by))
            held = [(c.state, c.sandbox) for c in cases.values() if c.writer == case.writer]
            check_room(held, case, max_pending)
            if len(cases) >= MAX_CASES:
                reason = f"the broker holds {MAX_CASES:,} requests for approval, and no more"
                raise Refusal(Code.RATE_LIMITED, reason, "try again later", retry_after=10)
            with self._redis.client(FAILED) as client:
                seconds = LINGER + max(0, round(case.expires - case.time))
                client.set(_body_key(case), case.body, ex=seconds)
            cases[case.id] = replace(case, body=b"")
        return None

    def _listed(self) -> list[Case]:
        now, cases = self._clock(), self._read()
        unheld = {case.id for case in self._unheld(cases)}
        listed = [
            case
            for case in sorted(cases.values(), key=lambda case: (case.time, case.id))
            if case.until > now or (case.state == "pending" and case.expires > now)
            if case.id not in unheld
        ]
        with self._redis.client(FAILED) as client:
            bodies = client.mget([_body_key(case) for case in listed]) if listed else []
        return [
            replace(case, body_is_whole=False) if body is None else replace(case, body=body)
            for case, body in zip(listed, bodies, strict=True)
        ]

    def _approve(self, case_id: str, by: str, seconds: int) -> None:
        check_period(seconds)
        until = self._clock() + seconds if seconds else 0
        with self._changing() as cases:
            case = cases.get(case_id)
            if case is None or case.state != "pending":
                raise gone(case_id)
            self._record("approve", case.outline() | {"by": by, "until": until or None})
            for each in list(cases.values()):
                if each is case or (until and (each.state, each.kind) == ("pending", case.kind)):
                    cases[each.id] = _answered(each, "approved", by, "", case.id)
            cases[case.id] = replace(cases[case.id], until=until)

    def _deny(self, case_id: str, by: str, reason: str) -> None:
        reason = checked_reason(reason)
        with self._changing() as cases:
            case = cases.get(case_id)
            if case is None or not (case.state == "pending" or case.until):
                raise gone(case_id)
            cases[case.id] = _answered(case, "denied", by, reason, case.id)
        # Afterwards, so that a broken journal can't prevent a no.
        self._record("deny", case.outline() | {"by": by, "reason": reason})

    def _unheld(self, cases: _Cases, writer: str = "", holding: Sequence[str] = ()) -> list[Case]:
        now = self._clock()
        if not (passing := [case for case in cases.values() if case.until <= now]):
            return []
        query = "SELECT id FROM writers WHERE id = ANY(%s) AND state = 'alive'"
        with self._postgres.connection(FAILED) as db:
            alive = {held for (held,) in db.execute(query, ([case.writer for case in passing],))}
        return [
            case
            for case in passing
            if case.writer not in alive
            or case.expires + LINGER < now
            or (case.writer == writer and case.id not in holding)
        ]

    def _read(self) -> _Cases:
        """Waits for a change under way, in which Redis is ahead and would seem to have lost all."""
        with self._transaction() as db:
            return self._at(stamp_of(db, NAME, wait=True))

    def _at(self, stamp: str) -> _Cases:
        if stamp != self._known[0] or not self._hashes.bears(NAME, stamp):
            [found] = self._hashes.read([(NAME, stamp, None)])
            self._known = stamp, {case_id: _decoded(text) for case_id, text in found.items()}
        return self._known[1]

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        """Threads wait here, and not with the connections that an approval's record needs."""
        if not self._turn.acquire(timeout=WAIT_SECONDS):
            raise Unavailable("the store of approvals", "it is busy", FAILED)
        try:
            with self._postgres.transaction(FAILED) as db:
                yield db
        finally:
            self._turn.release()

    @contextmanager
    def _changing(self) -> Iterator[_Cases]:
        with self._transaction() as db:
            turn = take_turns(db, [NAME])[NAME]
            before = self._at(turn.before)
            cases = dict(before)
            yield cases
            changed = {key: _encoded(c) for key, c in cases.items() if c is not before.get(key)}
            self._hashes.write([(turn, changed | dict.fromkeys(before.keys() - cases.keys()))])
            self._known = turn.after, cases
            waiting = {case.id for case in cases.values() if case.state == "pending"}
            over = [c for c in before.values() if c.state == "pending" and c.id not in waiting]
            if over:
                with self._redis.client(FAILED) as client:
                    client.unlink(*map(_body_key, over))


def _answered(case: Case, state: str, by: str, reason: str, answer: str) -> Case:
    case = replace(case, state=state, answered_by=storable(by), reason=reason, answer=answer)
    return replace(case, until=0, query="", body_is_whole=False)


def _body_key(case: Case) -> str:
    return f"{key_of(NAME)}:{case.id}:{case.time!r}"


def _encoded(case: Case) -> str:
    return orjson.dumps(asdict(case) | {"body": None}).decode()


def _decoded(text: str) -> Case:
    stored = orjson.loads(text)
    lists = {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
    return Case(**stored | lists | {"body": b""})
