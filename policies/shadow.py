"""A candidate for the team's Rego, run beside the enforced one. Its word is only recorded."""

import asyncio
from typing import Any

from policies.errors import Code, Refusal
from policies.org import Asker, OrgPolicy
from policies.questions import Decision, Question

PATIENCE = 0.025  # seconds that a request waits for the shadow, after its own decision
MAX_RUNNING = 64
MAX_REASONS, MAX_REASON = 3, 200

type Remark = dict[str, Any]


class Shadow:
    def __init__(self, org: OrgPolicy, revision: str) -> None:
        self.org = org
        self.revision = revision
        self._running: set[asyncio.Task[Remark]] = set()
        self._overdue: set[asyncio.Task[Remark]] = set()

    def begin(
        self, allowed: Decision, asker: Asker, question: Question, now: float | None
    ) -> asyncio.Task[Remark] | None:
        """`allowed` is the chain's yes. A shadow that has fallen behind gets no more work."""
        if self._overdue or len(self._running) >= MAX_RUNNING:
            return None
        task = asyncio.create_task(self._judge(allowed, asker, question, now))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(self._overdue.discard)
        return task

    async def remark(self, task: asyncio.Task[Remark] | None) -> tuple[Remark, bool]:
        """For the record, and whether it would be the same next time."""
        if task and not task.done():
            await asyncio.wait([task], timeout=PATIENCE)
        if task and task.done():
            return task.result(), self.org.cacheable and task.result()["decision"] != "error"
        if task:
            self._overdue.add(task)
        return self._says("unknown", Code.POLICY_TIMEOUT, ("it did not answer in time",)), False

    async def _judge(
        self, allowed: Decision, asker: Asker, question: Question, now: float | None
    ) -> Remark:
        try:
            decision = await self.org.narrow(allowed, asker, question, now)
        except Refusal as refusal:
            return self._says("error", refusal.code, (refusal.reason,))
        except Exception as error:  # whatever it was, the request goes on
            return self._says("error", Code.POLICY_FAILED, (type(error).__name__,))
        if decision.objection:
            code, reasons = decision.objection
            # A body is never read for the shadow's sake: that would hold the request up.
            return self._says(
                "unknown" if code is Code.UNINSPECTABLE_BODY else "deny", code, reasons
            )
        if asks := decision.asks[len(allowed.asks) :]:
            return self._says("ask", Code.APPROVAL_REQUIRED, asks)
        return {"revision": self.revision, "decision": "allow"}

    def _says(self, decision: str, code: Code, reasons: tuple[str, ...]) -> Remark:
        short = [reason[:MAX_REASON] for reason in reasons[:MAX_REASONS]]
        return {
            "revision": self.revision,
            "decision": decision,
            "code": code.value,
            "reasons": short,
        }
