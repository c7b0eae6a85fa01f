"""Checking the whole log in the background. Its state is a paper, so any replica can show it."""

import logging
import threading
import time
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from broker.proof.report import Report
from broker.verify import verify_archive
from exeat.service.errors import Unavailable
from exeat.service.service import Service
from policies.errors import ExeatError

BEAT = 0.5  # seconds between two notes of progress
SILENCE = 120  # after which a check is taken to have died with its replica

_PAPER = "console", "verification"


class Verification(BaseModel):
    version: Literal[1] = 1
    started: float
    done: int = 0
    total: int = 0
    report: Report | None = None
    failure: str = ""

    @property
    def running(self) -> bool:
        return not (self.report or self.failure)


class Verifier:
    """It blocks."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def latest(self) -> Verification | None:
        paper = self._service.stores.papers.get(*_PAPER)
        return Verification.model_validate(paper.body) if paper else None

    def start(self) -> None:
        """Unless one is running."""
        with self._lock:
            if (latest := self.latest()) and latest.running:
                return
            self._note(state := Verification(started=time.time()))
            self._thread = threading.Thread(target=self._verify, args=(state,), daemon=True)
            self._thread.start()

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _verify(self, state: Verification) -> None:
        noted = time.monotonic()

        def progress(done: int, total: int) -> None:
            nonlocal noted
            if self._service.draining.is_set():
                raise Unavailable("the console was stopped")
            if time.monotonic() - noted > BEAT:
                noted, state.done, state.total = time.monotonic(), done, total
                self._note(state)

        try:
            state.report = verify_archive(self._service.archive, progress=progress)
        except (ExeatError, OSError) as error:
            state.failure = str(error)
        except Exception:  # or it would seem to run, and then never to have been started
            logging.getLogger(__name__).exception("the check of the log failed")
            state.failure = "the service's own log has the cause"
        with suppress(ExeatError):  # the store is down, and the last note will expire
            self._note(state)

    def _note(self, state: Verification) -> None:
        expires = time.time() + SILENCE if state.running else None
        self._service.stores.papers.put(*_PAPER, state.model_dump(mode="json"), expires=expires)
