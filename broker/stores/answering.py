"""What approvals have in common, whichever store keeps the cases."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from broker.approvals import Answer, Case, RecordAct, gone
from broker.approvals_config import MAX_TIMEOUT
from broker.scope import Scope
from broker.stores.interface import APPROVALS, EVERYTHING, Events
from policies.errors import Code, Refusal

MAX_CASE = 2 * 1024 * 1024  # its text and its body
MAX_HINTED = 1000  # writers named in one event


class Answering(ABC):
    def __init__(self, events: Events, record: RecordAct, clock: Callable[[], float]) -> None:
        self._events = events
        self._record = record
        self._clock = clock

    @abstractmethod
    def end(self, issuer: str, project: str, *, path: str = "", link: str = "") -> None:
        """End the approvals for a time that were given to `path` or below it, or under `link`."""

    @abstractmethod
    def _file(self, case: Case, max_pending: int) -> Answer | None: ...

    @abstractmethod
    def _listed(self) -> list[Case]: ...

    @abstractmethod
    def _approve(self, case_id: str, by: str, seconds: int) -> None: ...

    @abstractmethod
    def _deny(self, case_id: str, by: str, reason: str) -> None: ...

    def file(self, case: Case, max_pending: int) -> Answer | None:
        size = len(case.body) + len(f"{case.outline()}{case.query}{case.links}{case.likeness}")
        if size > MAX_CASE or not re.fullmatch("[0-9a-f]{12,64}", case.id):
            raise Refusal(Code.APPROVALS_FAILED, "the request is too large or malformed to be held")
        # A sidecar chooses neither the answer, nor the time by which an approval has run out.
        now, timeout = self._clock(), case.expires - case.time
        case = replace(case, time=now, expires=now + min(MAX_TIMEOUT, timeout), until=0)
        case = replace(case, state="pending", answered_by="", reason="", answer="")
        answer = self._file(case, max_pending)
        if answer is None:
            self._events.publish(APPROVALS, {"writers": [case.writer]})
        return answer

    def cases(self, scope: Scope = EVERYTHING) -> list[Case]:
        return [c for c in self._listed() if scope.covers(c.issuer, c.project, c.agent)]

    def find(self, case_id: str, scope: Scope = EVERYTHING) -> Case:
        return _among(self.cases(scope), case_id)

    def approve(
        self, case_id: str, *, by: str, seconds: int = 0, scope: Scope = EVERYTHING
    ) -> Case:
        cases = self.cases(scope)
        case = _among(cases, case_id)
        self._approve(case.id, by, seconds)
        alike = {each.writer for each in cases if seconds and each.kind == case.kind}
        writers = sorted((alike | {case.writer}) - {""})
        self._events.publish(APPROVALS, {"writers": writers[:MAX_HINTED]})
        return case

    def deny(self, case_id: str, *, by: str, reason: str = "", scope: Scope = EVERYTHING) -> Case:
        case = self.find(case_id, scope)
        try:
            self._deny(case.id, by, reason)
        finally:  # it may have taken effect, and failed only to be recorded
            self._events.publish(APPROVALS, {"writers": [case.writer]})
        return case


def _among(cases: list[Case], case_id: str) -> Case:
    """By its whole id alone: a prefix could come to name a request that was never shown."""
    for case in cases:
        if case.id == case_id.strip().lower():
            return case
    raise gone(case_id)
