"""Finding a request's credential, with a limit on how often an address may offer a bad one."""

import asyncio
import hmac
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from exeat.office.tokens import digest
from exeat.service.app import form_of
from exeat.service.credentials import Credentials
from exeat.service.errors import Forbidden, TooMany, Unauthenticated
from exeat.service.principal import ANONYMOUS, Principal
from exeat.service.service import Service
from exeat.service.sessions import cookie_name, signed_in

MAX_FAILURES = 60  # from one address, in one window
WINDOW = 60
MAX_REMEMBERED = 100_000
THREADS = 8


class Authenticator:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._window = 0
        self._failures: dict[str | None, set[str]] = {}  # so one that is retried counts once
        self._known: OrderedDict[str, None] = OrderedDict()
        # Apart, so that a provider or an API server that hangs holds up only its own callers.
        self._own = ThreadPoolExecutor(THREADS, "tokens")
        self._outside = ThreadPoolExecutor(THREADS, "jwts")

    def close(self) -> None:
        for threads in (self._own, self._outside):
            threads.shutdown(wait=False, cancel_futures=True)

    async def __call__(self, request: web.Request) -> Principal:
        service = self._service
        if (header := request.headers.get("Authorization")) is not None:
            scheme, _, token = header.partition(" ")
            if scheme.lower() != "bearer" or not token.isascii():
                raise Unauthenticated("only a token is taken", "send Authorization: Bearer TOKEN")
            return await self.attempt(request, token.strip(), service.part(Credentials).bearer)
        if not (cookie := request.cookies.get(cookie_name(service))):
            return ANONYMOUS
        who = await self.attempt(request, cookie, lambda cookie: signed_in(service, cookie))
        if request.method != "GET":
            await _check_csrf(request, who)
        return who

    async def attempt[T](self, request: web.Request, secret: str, check: Callable[[str], T]) -> T:
        """`check(secret)` on a thread. If it raises `Unauthenticated`, that counts as a failure.

        What has worked before is still checked past the limit. Behind a load balancer all callers
        have one address, and a stranger must not be able to lock the fleet out.
        """
        if (window := int(time.monotonic() // WINDOW)) != self._window:
            self._window, self._failures = window, {}
        key = digest(secret)
        if len(self._failures.get(request.remote, ())) >= MAX_FAILURES and key not in self._known:
            raise TooMany("too many sign-ins from this address have failed", "wait a minute")
        threads = self._outside if secret.startswith("eyJ") else self._own
        try:
            result = await asyncio.get_running_loop().run_in_executor(threads, check, secret)
        except Unauthenticated:
            self._known.pop(key, None)
            self._failures.setdefault(request.remote, set()).add(key)
            self._service.metrics.add("failed_sign_ins_total", "Credentials that were refused.")
            raise
        self._known[key] = None
        self._known.move_to_end(key)
        if len(self._known) > MAX_REMEMBERED:
            self._known.popitem(last=False)
        return result


async def _check_csrf(request: web.Request, who: Principal) -> None:
    sent = request.headers.get("X-CSRF-Token", "")
    if not sent and request.content_type == "application/x-www-form-urlencoded":
        sent = dict(await form_of(request)).get("csrf", "")
    if not hmac.compare_digest(digest(sent), digest(who.csrf)):
        raise Forbidden("this did not come from one of the console's pages", "reload the page")
