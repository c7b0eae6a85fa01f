"""This process's subscribers, and the thread that listens for them."""

import logging
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

import orjson

from broker.stores.interface import Message
from policies.errors import ExeatError, Refusal

MAX_MESSAGE = 64 * 1024
PAUSE = 0.25  # seconds before listening again after a failure

log = logging.getLogger(__name__)


class Topics(ABC):
    def __init__(self) -> None:
        self._subscribers: dict[object, tuple[str, Callable[[Message], object]]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="events", daemon=True)
        self._thread.start()

    @abstractmethod
    def _send(self, event: bytes) -> None: ...

    @abstractmethod
    def _receive(self) -> list[bytes]:
        """Waits a moment at most."""

    def publish(self, topic: str, message: Message) -> None:
        event = orjson.dumps({"version": 1, "topic": topic, "message": message})
        if len(event) > MAX_MESSAGE or not re.fullmatch(r"[!-~]{1,200}", topic):
            raise ExeatError(f"an event for {topic[:40]!r} is too large, or its topic malformed")
        try:
            self._send(event)
        except Refusal as refusal:
            log.warning("an event for %s is lost, because %s", topic, refusal.reason)

    def subscribe(self, topic: str, callback: Callable[[Message], object]) -> Callable[[], None]:
        key = object()
        self._subscribers[key] = topic, callback

        def cancel() -> None:
            self._subscribers.pop(key, None)

        return cancel

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _listen(self) -> None:
        while not self._closed.is_set():
            try:
                for event in self._receive():
                    self._deliver(orjson.loads(event))
            except Refusal:
                self._closed.wait(PAUSE)
            except Exception:
                log.exception("an event could not be read")
                self._closed.wait(PAUSE)

    def _deliver(self, event: Message) -> None:
        for topic, callback in self._subscribers.copy().values():
            if (event["version"], event["topic"]) == (1, topic):
                try:
                    callback(event["message"])
                except Exception:
                    log.exception("a subscriber to %s failed", topic)
