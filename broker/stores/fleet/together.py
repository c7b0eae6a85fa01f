"""Group commit: what threads ask for while one transaction runs goes into the next together."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from policies.errors import Refusal


class Together[Asked, Answer]:
    def __init__(self, work: Callable[[list[Asked]], list[Answer]], enough: int) -> None:
        self._work = work
        self._enough = enough
        self._waiting: deque[tuple[Sequence[Asked], Future[list[Answer]]]] = deque()
        self._changed = threading.Condition()
        self._busy = False

    def ask(self, asked: Sequence[Asked]) -> list[Answer]:
        mine: Future[list[Answer]] = Future()
        self._waiting.append((asked, mine))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: mine.done() or not self._busy)
                if mine.done():
                    return mine.result()
                self._busy = True
            try:
                self._serve()
            finally:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()

    def _serve(self) -> None:
        group: list[tuple[Sequence[Asked], Future[list[Answer]]]] = []
        everything: list[Asked] = []
        while self._waiting and len(everything) < self._enough:
            group.append(self._waiting.popleft())
            everything += group[-1][0]
        try:
            answers = iter(self._work(everything))
        except BaseException as error:
            while isinstance(error, Refusal) and self._waiting:  # or each waits out a time-out
                group.append(self._waiting.popleft())
            for _, future in group:
                future.set_exception(error)
        else:
            for asked, future in group:
                future.set_result([next(answers) for _ in asked])
