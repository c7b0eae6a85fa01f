"""Tells people that a request waits. Nothing here delays a request or decides one."""

import asyncio
import hmac
import logging
import threading
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from urllib.parse import urlsplit

import orjson

from broker.approvals import Case
from broker.approvals_config import WebhookConfig
from policies.errors import ExeatError
from tokenizer.store import SecretStore

VERSION = 1
NOTICES_A_MINUTE = 30  # for each sandbox: one that asks and hangs up is never at `max_pending`
MAX_CALLS = 32  # at once
TIMEOUT = 10

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, store: SecretStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._minute = 0
        self._notices: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls = threading.BoundedSemaphore(MAX_CALLS)

    def notify(self, case: Case, webhook: WebhookConfig | None) -> None:
        if (minute := int(self._clock() // 60)) != self._minute:
            self._minute, self._notices = minute, Counter()
        self._notices[case.sandbox] += 1
        if self._notices[case.sandbox] == NOTICES_A_MINUTE + 1:
            log.warning(
                "%s asks for approval too often to announce; see exeat approvals", case.agent
            )
        if self._notices[case.sandbox] > NOTICES_A_MINUTE:
            return
        log.warning("%s", _announcement(case))
        if webhook:
            self._tasks.add(task := asyncio.create_task(self._call(case, webhook)))
            task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _call(self, case: Case, webhook: WebhookConfig) -> None:
        expires = f"{datetime.fromtimestamp(case.expires, UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {"version": VERSION, "type": "approval.requested", "text": _announcement(case)}
        body = orjson.dumps(event | case.outline() | {"expires": expires})
        headers = {"Content-Type": "application/json", "User-Agent": "exeat"}
        if webhook.secret:
            try:
                key = await self._store.get(webhook.secret)
            except ExeatError as error:
                return _failed(webhook.url, f"it can't be signed: {error.reason}")
            now = int(self._clock())
            digest = hmac.digest(key.reveal(), b"%d.%b" % (now, body), "sha256")
            headers["Exeat-Signature"] = f"t={now},v1={digest.hex()}"
        if not self._calls.acquire(blocking=False):
            return _failed(webhook.url, f"{MAX_CALLS} earlier calls are still open")
        # A daemon, so that a receiver that hangs does not hold up the sidecar's exit.
        threading.Thread(target=self._post, args=(webhook.url, body, headers), daemon=True).start()
        return None

    def _post(self, url: str, body: bytes, headers: dict[str, str]) -> None:
        from http.client import HTTPException
        from urllib import request

        opener = request.OpenerDirector()  # with no handler for redirects, or for other schemes
        for handler in (request.ProxyHandler(), request.HTTPHandler(), request.HTTPSHandler()):
            opener.add_handler(handler)
        try:
            with opener.open(request.Request(url, body, headers), timeout=TIMEOUT) as reply:
                if not 200 <= reply.status < 300:
                    _failed(url, f"it answered {reply.status}")
        except OSError as error:
            _failed(url, ascii(str(getattr(error, "reason", error))))
        except (HTTPException, ValueError):
            _failed(url, "it does not speak HTTP")
        finally:
            self._calls.release()


def _announcement(case: Case) -> str:
    """Only a path of names and a canonical host, which are text to any terminal or chat."""
    host = case.url.split("/")[2]
    return f"{case.agent} waits for approval to reach {host}: exeat approvals show {case.id}"


def _failed(url: str, why: str) -> None:
    log.warning("the approvals webhook at %s failed: %s", urlsplit(url).netloc, why)
