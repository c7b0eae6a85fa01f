"""From a table of routes to an aiohttp application: who is calling, may they, and with what."""

import asyncio
import inspect
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, get_origin, get_type_hints
from urllib.parse import parse_qsl

from aiohttp import web
from pydantic import TypeAdapter, ValidationError

from exeat.service.errors import (
    BadRequest,
    Forbidden,
    NotFound,
    ServiceError,
    TooLarge,
    Unauthenticated,
    to_wire,
)
from exeat.service.lanes import LANE, THREADS, lane_of
from exeat.service.metrics import Metrics
from exeat.service.principal import ANONYMOUS, Principal
from exeat.service.routing import MAX_BODY, Audience, Route
from policies.errors import ExeatError

BODY_SECONDS = 60  # for a whole body to arrive
MAX_FIELDS = 1000

type Authenticate = Callable[[web.Request], Awaitable[Principal]]
"""Gives `ANONYMOUS` if no credential came, and raises for a bad one."""
type ErrorPage = Callable[[web.Request, int, ExeatError], web.StreamResponse]

WHO = web.RequestKey("who", Principal)
_BODY = web.RequestKey("body", bytes)
_BEGUN = web.RequestKey("begun", bool)
_LOOPBACK = re.compile(r"(127\.0\.0\.1|([\w-]+\.)?localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


def plain_page(request: web.Request, status: int, error: ExeatError) -> web.StreamResponse:
    return web.Response(status=status, text=f"{error}\n")


class Api:
    """`service` is whatever the handlers expect under that name."""

    def __init__(
        self,
        routes: Iterable[Route],
        service: object,
        authenticate: Authenticate,
        *,
        metrics: Metrics | None = None,
        error_page: ErrorPage = plain_page,
        explain: Callable[[Exception], ExeatError | None] = lambda error: None,
        recheck: float | None = None,
        local: bool = False,
    ) -> None:
        """`explain` words an exception that is no bug, such as a store's.

        Every `recheck` seconds, a long request is cut unless its caller is still what it was.
        With `local` it answers only to loopback's own names, so no page can rebind another to it.
        """
        self._recheck, self._local = recheck, local
        self._service, self._authenticate = service, authenticate
        self._metrics = metrics or Metrics()
        self._error_page, self._explain = error_page, explain
        self._lanes = {name: ThreadPoolExecutor(size, name) for name, size in THREADS.items()}
        self.app = web.Application(middlewares=[self._unrouted])
        self.app.on_response_prepare.append(_guard_reply)
        self.app.on_cleanup.append(self._close)
        # A fixed path goes before a pattern that would take it.
        for route in sorted(routes, key=lambda route: len(route.path_names)):
            self.app.router.add_route(route.method, route.path, partial(self._serve, route))

    async def _close(self, _: web.Application) -> None:
        for lane in self._lanes.values():
            await asyncio.to_thread(lane.shutdown, cancel_futures=True)

    @web.middleware
    async def _unrouted(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if request.match_info.http_exception is None:
            return await handler(request)
        reason = f"there is no {request.method} {request.path[:200]} here"
        return _as_json(NotFound(reason, "/openapi.json lists the routes"))

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        started, status = time.monotonic(), 499
        before = LANE.set(self._lanes[lane_of(route)])
        try:
            reply = await self._answer(route, request)
            status = reply.status
            return reply
        except web.HTTPException as redirect:
            status = redirect.status
            raise
        finally:
            LANE.reset(before)
            name, took = f"{route.method} {route.path}", time.monotonic() - started
            self._metrics.add("requests_total", "Ended.", route=name, status=str(status))
            self._metrics.add("request_seconds_total", "Spent answering.", took, route=name)

    async def _answer(self, route: Route, request: web.Request) -> web.StreamResponse:
        try:
            who = await self._admit(route, request)
            with self._watching(request, who):
                return await self._call(route, await self._arguments(route, request, who))
        except web.HTTPException:
            raise
        except Exception as caught:
            gone = request.transport is None or request.transport.is_closing()
            if gone and isinstance(caught, ConnectionError):
                return web.Response(status=499)
            error = self._explain(caught) or caught
            if not isinstance(error, ExeatError):
                log.exception("%s %s failed", route.method, route.path)
                error = ServiceError("the service failed", "its log has the cause")
            if request.get(_BEGUN) and request.transport:
                request.transport.abort()  # a reply that was cut short must not look whole
            if route.page:
                return self._error_page(request, to_wire(error)[0], error)
            return _as_json(error)

    @contextmanager
    def _watching(self, request: web.Request, who: Principal) -> Iterator[None]:
        async def watch(seconds: float) -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    if await self._authenticate(request) != who:
                        break
                except (Unauthenticated, Forbidden):
                    break
                except Exception:  # a store that is down must not keep revocations from sidecars
                    continue
            if request.transport:
                request.transport.abort()

        due = self._recheck if who.kind != "anonymous" else None
        watcher = asyncio.create_task(watch(due)) if due else None
        try:
            yield
        finally:
            if watcher:
                watcher.cancel()

    async def _admit(self, route: Route, request: web.Request) -> Principal:
        if self._local and not _LOOPBACK.fullmatch(request.host):
            raise Forbidden("this answers only as 127.0.0.1 or localhost")
        # Even where no credential is needed: another site must not sign a visitor in as somebody.
        site = request.headers.get("Sec-Fetch-Site", "none")
        # It may link to a page, but not to the API, where even a GET can be a recorded act.
        is_link = request.method == "GET" and route.page
        if not is_link and site not in ("same-origin", "none"):
            raise Forbidden("another site sent this request")
        try:
            who = await self._authenticate(request)
        except Exception:
            if Audience.ANYONE not in route.to:
                raise
            who = ANONYMOUS
        if not route.admits(who):
            if who.kind == "anonymous":
                raise Unauthenticated("no credential came", "send Authorization: Bearer TOKEN")
            reason = f"{who.name} may not {route.method} {route.path}"
            raise Forbidden(reason, f"that is for: {', '.join(route.to)}")
        request[WHO] = who
        return who

    async def _arguments(
        self, route: Route, request: web.Request, who: Principal
    ) -> dict[str, object]:
        given: dict[str, object] = {"service": self._service, "who": who, "request": request}
        read = route.adapters
        try:
            for name in route.path_names:
                text = request.match_info[name]
                given[name] = read[name].validate_python(text) if name in read else text
            if "query" in read:
                given["query"] = _fields(read["query"], route.types["query"], request.query.items())
            if "form" in read:
                given["form"] = _fields(read["form"], route.types["form"], await form_of(request))
            if "body" in route.wants:
                body = await read_body(request, route.max_body)
                given["body"] = (
                    read["body"].validate_json(body or b"{}") if "body" in read else body
                )
        except ValidationError as error:
            raise BadRequest(_in_words(error), "/openapi.json describes each route") from None
        return {name: given[name] for name in route.wants}

    async def _call(self, route: Route, arguments: Mapping[str, object]) -> web.StreamResponse:
        if inspect.iscoroutinefunction(route.handler):
            return _reply(route, await route.handler(**arguments))
        return await asyncio.get_running_loop().run_in_executor(
            LANE.get(), lambda: _reply(route, route.handler(**arguments))
        )


async def read_body(request: web.Request, limit: int) -> bytes:
    """Once read it is kept, so that a form's check and its handler both see it."""
    if _BODY not in request:
        too_large = TooLarge(f"the body is over {limit:,} bytes", "send less at a time")
        if (request.content_length or 0) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.content.iter_any():
                    body += piece
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, web.RequestPayloadError):
            raise BadRequest(f"the body did not arrive whole within {BODY_SECONDS}s") from None
        request[_BODY] = bytes(body)
    return request[_BODY]


async def form_of(request: web.Request) -> list[tuple[str, str]]:
    try:
        text = (await read_body(request, MAX_BODY)).decode()
        return parse_qsl(text, keep_blank_values=True, max_num_fields=MAX_FIELDS)
    except ValueError:
        raise BadRequest(f"the form is not UTF-8, or has over {MAX_FIELDS} fields") from None


def _fields(adapter: TypeAdapter[Any], kind: Any, pairs: Iterable[tuple[str, str]]) -> object:
    """A name may come several times for a field that is a list."""
    hints = get_type_hints(kind)
    values: dict[str, Any] = {}
    for name, value in pairs:
        if get_origin(hints.get(name)) in (list, tuple, set, frozenset):
            values.setdefault(name, []).append(value)
        elif name != "csrf":
            values[name] = value
    return adapter.validate_python(values)


def _reply(route: Route, result: object) -> web.StreamResponse:
    if isinstance(result, web.StreamResponse):
        return result
    if isinstance(result, bytes):
        return web.Response(body=result, content_type=route.produces)
    if "return" not in route.adapters:
        return web.Response(status=204)
    body = route.adapters["return"].dump_json(result, by_alias=True)
    return web.Response(body=body, content_type="application/json")


def _as_json(error: ExeatError) -> web.Response:
    status, body = to_wire(error)
    reply = web.json_response(body, status=status)
    if status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        reply.headers["Retry-After"] = str(body.get("retry_after", 1))
    return reply


def _in_words(error: ValidationError) -> str:
    """Never the value, which may be a secret."""
    found = error.errors(include_input=False)[:5]
    places = (".".join(map(str, each["loc"]))[:100] or "the request" for each in found)
    texts = (each["msg"].removeprefix("Value error, ")[:300] for each in found)
    return "; ".join(f"{place}: {text}" for place, text in zip(places, texts, strict=True))


async def _guard_reply(request: web.Request, reply: web.StreamResponse) -> None:
    request[_BEGUN] = True
    reply.headers["Server"] = "exeat"
    for name, value in _HEADERS.items():
        reply.headers.setdefault(name, value)
