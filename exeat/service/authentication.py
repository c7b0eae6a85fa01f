"""Finding a request's credential, and checking it where bad ones can't hold up good ones."""

import asyncio
import hmac
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from exeat.office.tokens import TOKEN, digest
from exeat.service.app import form_of
from exeat.service.credentials import Credentials
from exeat.service.errors import Forbidden, Unauthenticated
from exeat.service.principal import ANONYMOUS, Principal
from exeat.service.service import Service
from exeat.service.sessions import cookie_name, signed_in

MAX_FAILURES = 60  # from one address, in one window
WINDOW = 60
MAX_REMEMBERED = 100_000
THREADS = {"known": 8, "new": 4, "doubtful": 2}


class Authenticator:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._count_failure = service.metrics.counter(
            "failed_sign_ins_total", "Credentials that were refused."
        )
        self._window = 0
        self._failures: Counter[str | None] = Counter()
        self._known: OrderedDict[str, None] = OrderedDict()
        # Twice, so that a provider or an API server that hangs holds up only its own callers.
        self._threads = {
            (standing, own): ThreadPoolExecutor(size, standing)
            for standing, size in THREADS.items()
            for own in (True, False)
        }

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def __call__(self, request: web.Request) -> Principal:
        service = self._service
        if (header := request.headers.get("Authorization")) is not None:
            scheme, _, token = header.partition(" ")
            if scheme.lower() != "bearer" or not token.isascii():
                raise Unauthenticated("only a token is taken", "send Authorization: Bearer TOKEN")
            own = bool(TOKEN.fullmatch(token := token.strip())) or "." not in token  # so no JWT
            return await self.attempt(request, token, service.part(Credentials).bearer, own=own)
        if not (cookie := request.cookies.get(cookie_name(service))):
            return ANONYMOUS
        who = await self.attempt(request, cookie, lambda it: signed_in(service, it), own=True)
        if request.method != "GET":
            await _check_csrf(request, who)
        return who

    async def attempt[T](
        self, request: web.Request, secret: str, check: Callable[[str], T], *, own: bool = False
    ) -> T:
        """`check(secret)` on a thread. If it raises `Unauthenticated`, that counts as a failure.

        With `own` it asks nobody but the stores. Failures get an address fewer threads and never a
        refusal: behind a load balancer all callers have one address, and no secret here can be
        guessed.
        """
        if (window := int(time.monotonic() // WINDOW)) != self._window:
            self._window, self._failures = window, Counter()
        key = digest(secret)
        unknown = "doubtful" if self._failures[request.remote] >= MAX_FAILURES else "new"
        threads = self._threads["known" if key in self._known else unknown, own]
        try:
            result = await asyncio.get_running_loop().run_in_executor(threads, check, secret)
        except Unauthenticated:
            self._known.pop(key, None)
            self._failures[request.remote] += 1
            self._count_failure()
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
