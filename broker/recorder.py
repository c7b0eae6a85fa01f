"""Decisions and outcomes as journal records, and the limit on how fast refusals are written."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

from orjson import dumps

from broker.interface import Context, SecretUsed
from broker.journal import Journal
from broker.records import CLIP_ABOVE, clipped, encode
from broker.segments import Segment
from policies.errors import Code

REFUSAL_BURST = 1000  # for each sandbox, in records; one over 1 KiB counts once for each KiB
REFUSALS_A_SECOND = 5
MISUSE = frozenset({Code.PLACEHOLDER_MISUSE, Code.FOREIGN_CREDENTIAL})


class Recorders:
    """What one writer's recorders share: ids, each sandbox's credit, and refusals only counted."""

    def __init__(self, journal: Journal, writer: str, clock: Callable[[], float]) -> None:
        self.journal = journal
        self.clock = clock
        self.next_id = map(f"{writer}-".__add__, map(str, count(1))).__next__
        self._contexts = count(1)
        self._debts: dict[tuple[str, bool], tuple[float, float]] = {}  # how much, and as of when
        self._counts: dict[tuple[JournalRecorder, Code], tuple[str, float, int]] = {}

    def recorder(self, context: Context) -> "JournalRecorder":
        return JournalRecorder(self, context, next(self._contexts))

    def admits(self, sandbox: str, misuse: bool, size: int) -> bool:
        """A leaky bucket. Misuse has its own, so that a flood of other refusals can't hide it."""
        now = self.clock()
        debt = self._debt((sandbox, misuse), now)
        if debt + 1 > REFUSAL_BURST:
            return False
        self._debts[sandbox, misuse] = debt + 1 + size // 1024, now
        return True

    def count(self, recorder: "JournalRecorder", code: Code) -> str:
        """Returns the id of the count record that will stand for this refusal."""
        key = recorder, code
        record_id, since, number = self._counts.get(key) or (self.next_id(), self.clock(), 0)
        self._counts[key] = record_id, since, number + 1
        return record_id

    def write_counts(self) -> None:
        counts, self._counts = self._counts, {}
        for (recorder, code), (record_id, since, number) in counts.items():
            record = {"type": "count", "time": since, "id": record_id, "code": code}
            self.journal.append(dumps(record | {"context": recorder.introduce(), "count": number}))
        now = self.clock()
        self._debts = {key: debt for key, debt in self._debts.items() if self._debt(key, now)}

    def _debt(self, key: tuple[str, bool], now: float) -> float:
        debt, since = self._debts.get(key, (0.0, now))
        return max(0.0, debt - max(0.0, now - since) * REFUSALS_A_SECOND)


class JournalRecorder:
    __slots__ = ("_clock", "_context", "_introduced_in", "_journal", "_number", "_shared")

    def __init__(self, shared: Recorders, context: Context, number: int) -> None:
        self._shared = shared
        self._journal = shared.journal
        self._clock = shared.clock
        self._context = context
        self._number = number
        self._introduced_in: Segment | None = None

    def decision(
        self,
        *,
        code: Code | None,
        protocol: str,
        method: str,
        host: str,
        port: int,
        path: str,
        query: Sequence[str] = (),
        secrets: Sequence[SecretUsed] = (),
        detail: Mapping[str, object] | None = None,
    ) -> str:
        decision_id = self._shared.next_id()
        record = {
            "type": "decision",
            "time": self._clock(),
            "id": decision_id,
            "context": self._number,
            "code": code,
            "protocol": protocol,
            "method": method,
            "host": host,
            "port": port,
            "path": path,
            "query": query,
            "secrets": [(each.name, str(each.source), each.version) for each in secrets],
            "detail": detail,
        }
        try:
            body = dumps(record)
            if len(body) > CLIP_ABOVE:
                body = clipped(record)
        except TypeError:
            body = clipped(record)
        if code is not None:
            misuse = code in MISUSE or bool(detail and detail.get("misuse"))
            if not self._shared.admits(self._context.sandbox, misuse, len(body)):
                return self._shared.count(self, code)
        if self._introduced_in is not self._journal.segment:
            self.introduce()
        self._journal.append(body)
        return decision_id

    def outcome(
        self,
        decision_id: str,
        *,
        status: int | None,
        bytes_sent: int,
        bytes_received: int,
        code: Code | None = None,
        refused: bool = False,
        scrubbed: bool = False,
        address: str = "",
    ) -> None:
        record = {
            "type": "outcome",
            "time": self._clock(),
            "id": decision_id,
            "status": status,
            "sent": bytes_sent,
            "received": bytes_received,
            "address": address,
        }
        if code or refused or scrubbed:
            record |= {"code": code, "refused": refused, "scrubbed": scrubbed}
        try:
            body = dumps(record)
        except TypeError:
            body = clipped(record)
        self._journal.append(body)

    def introduce(self) -> int:
        """Write the context once in each segment, so that a segment can be read without others."""
        if self._introduced_in is not self._journal.segment:
            self._introduced_in = self._journal.segment
            context, chain = self._context, self._context.chain
            record = {
                "type": "context",
                "time": self._clock(),
                "context": self._number,
                "issuer": chain.issuer,
                "project": chain.project,
                "agent": chain.path,
                "task": chain.task,
                "trust": chain.trust,
                "sandbox": context.sandbox,
                "launched_by": context.launched_by,
                "policy_revision": context.policy_revision,
                "runtime": context.runtime,
                "isolation": context.isolation,
                "profile": context.profile,
                "chain": chain.id,
                "links": chain.tokens,
            }
            self._journal.append(encode(record))
        return self._number
