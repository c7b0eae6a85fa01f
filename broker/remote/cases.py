"""A joined sidecar's held requests, which wait in the broker's store."""

from collections.abc import Sequence

from broker.approvals import Answer, Case
from broker.chains import Chain
from broker.remote.contact import Contact
from broker.remote.line import Denied, Line
from broker.remote.wire import Answered, Filing, Holding
from policies.errors import Code, Refusal


class RemoteCases:
    """For one thread. The broker applies its own `max_pending`, and sends the webhook."""

    def __init__(self, line: Line, contact: Contact) -> None:
        self._line, self._contact = line, contact
        self._filed: set[str] = set()  # and not known to be closed

    @property
    def writer(self) -> str:
        return self._contact.terms.writer

    def file(self, case: Case, chain: Chain, max_pending: int) -> Answer | None:
        told = {name: getattr(case, name) for name in Filing.model_fields if name != "chain"}
        told["url"] += f"?{case.query}" if case.query else ""
        filing = Filing(chain=self._line.seats.ref(chain.tokens), **told)
        self._filed.add(case.id)
        return self._call("POST", "/cases", Answered, filing).answer

    def unanswered(self) -> set[str]:
        return self._call("GET", "/cases", set[str])

    def close(self, case_id: str) -> Answer | None:
        answer = self._call("DELETE", f"/cases/{case_id}", Answered).answer
        self._filed.discard(case_id)
        return answer

    def tidy(self, now: float, holding: Sequence[str]) -> None:
        if self._filed.difference(holding) and self._contact.connected:
            self._call("PUT", "/cases", object, Holding(cases=tuple(holding)))
            self._filed.intersection_update(holding)

    def _call[T](
        self, method: str, below: str, reply: type[T], body: Filing | Holding | None = None
    ) -> T:
        try:
            return self._line.call(method, self._contact.path(below), reply, body)
        except Denied as denied:
            raise Refusal(Code.APPROVALS_FAILED, denied.reason, "send it again") from None
