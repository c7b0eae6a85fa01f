"""The requests that this process holds for approval, and the watch for their answers."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from broker import approvals
from broker.approvals import Answer, Case
from broker.approvals_config import ApprovalsConfig
from broker.chains import Chain
from broker.database import STORE_ERRORS, NewerFormat, store_refusal
from broker.interface import Approval, Declined, Petition
from broker.webhook import Notifier
from policies.errors import Code, Refusal
from policies.units import format_duration
from tokenizer.store import SecretStore


class Cases(Protocol):
    """One writer's share of the store of approvals. Every method blocks."""

    @property
    def writer(self) -> str: ...

    def file(self, case: Case, chain: Chain, max_pending: int) -> Answer | None: ...

    def unanswered(self) -> set[str]: ...

    def close(self, case_id: str) -> Answer | None: ...

    def tidy(self, now: float, holding: Sequence[str]) -> None: ...


class LocalCases:
    def __init__(self, home: Path, writer: str) -> None:
        self._home, self.writer = home, writer

    def file(self, case: Case, chain: Chain, max_pending: int) -> Answer | None:
        return approvals.file_case(self._home, case, max_pending)

    def unanswered(self) -> set[str]:
        return approvals.unanswered(self._home, self.writer)

    def close(self, case_id: str) -> Answer | None:
        return approvals.close_case(self._home, case_id)

    def tidy(self, now: float, holding: Sequence[str]) -> None:
        approvals.tidy(self._home, now, self.writer, holding)


class WaitingRoom:
    """One thread does all its work on the store, so a withdrawal can't overtake its filing."""

    def __init__(
        self,
        cases: Cases,
        config: ApprovalsConfig,
        store: SecretStore,
        revoked: Callable[[Chain], bool],
        clock: Callable[[], float],
    ) -> None:
        self.config = config
        self._cases = cases
        self._revoked = revoked
        self._clock = clock
        self._notifier = Notifier(store, clock)
        self._thread = ThreadPoolExecutor(1, "approvals")
        self._holding: set[str] = set()
        self._waiting: dict[str, tuple[Chain, asyncio.Event]] = {}  # those that are in the store

    async def approval(self, petition: Petition) -> Approval:
        config, chain, writer = self.config, petition.context.chain, self._cases.writer
        case = Case.of(petition, secrets.token_hex(6), writer, self._clock(), config.timeout)
        self._holding.add(case.id)
        try:
            answer = await self._in_store(self._cases.file, case, chain, config.max_pending)
            answer = answer or await self._wait(case, chain, config)
        except asyncio.CancelledError:
            with suppress(RuntimeError):  # the thread has ended, and `close` has tidied
                self._thread.submit(self._cases.close, case.id)
            raise
        finally:
            self._holding.discard(case.id)
            self._waiting.pop(case.id, None)
        if answer is None:
            reason = f"nobody approved this request within {format_duration(config.timeout)}"
            raise Refusal(Code.APPROVAL_TIMEOUT, reason, "tell a person, then send it again")
        if not answer.approved:
            raise Declined(answer.given, answer.reason)
        return answer.given

    async def look(self) -> None:
        """Wake the requests that have been answered, and those whose agents are revoked."""
        if waiting := dict(self._waiting):
            with suppress(Refusal):  # each is told of a lasting fault when its time is up
                unanswered = await self._in_store(self._cases.unanswered)
                for case_id, (chain, woken) in waiting.items():
                    if case_id not in unanswered or self._revoked(chain):
                        woken.set()

    async def tidy(self) -> None:
        with suppress(Refusal):
            await self._in_store(self._cases.tidy, self._clock(), tuple(self._holding))

    async def close(self) -> None:
        self._notifier.close()
        self._holding.clear()
        await self.tidy()
        self._thread.shutdown(wait=False)

    async def _wait(self, case: Case, chain: Chain, config: ApprovalsConfig) -> Answer | None:
        woken = asyncio.Event()
        self._waiting[case.id] = chain, woken
        self._notifier.notify(case, config.webhook)
        with suppress(TimeoutError):
            await asyncio.wait_for(woken.wait(), config.timeout)
        answer = await self._in_store(self._cases.close, case.id)
        if self._revoked(chain):
            raise Refusal(Code.CHAIN_REVOKED, f"{chain.path} has been revoked", "stop this work")
        if answer is None and woken.is_set():
            reason = "the request was withdrawn from those that wait for approval"
            raise Refusal(Code.APPROVALS_FAILED, reason, "send it again")
        return answer

    async def _in_store[T](self, work: Callable[..., T], *args: object) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, work, *args)
        except NewerFormat as error:
            reason = "the store of approvals is from a newer exeat"
            raise Refusal(Code.APPROVALS_FAILED, reason, error.hint) from error
        except (*STORE_ERRORS, RuntimeError) as error:  # the last, once the thread has ended
            raise store_refusal(Code.APPROVALS_FAILED, "store of approvals", error) from error
