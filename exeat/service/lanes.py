"""Threads for each kind of caller, so that no kind can keep another waiting."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar

from exeat.config.access import Role
from exeat.service.routing import Audience, Route

# An auditor's question may hold one of PostgreSQL's connections for long, and there are 16.
THREADS = {"sidecars": 32, "people": 16, "auditors": 8, "strangers": 4}

LANE: ContextVar[ThreadPoolExecutor | None] = ContextVar("lane", default=None)
"""That of the request under way."""


def lane_of(route: Route) -> str:
    if Audience.ANYONE in route.to:
        return "strangers"
    if Audience.SIDECAR in route.to:
        return "sidecars"
    return "auditors" if route.to == (Role.AUDITOR,) else "people"


class InLane(ThreadPoolExecutor):
    """As a loop's default, it keeps `asyncio.to_thread` in the request's lane.

    Its own threads are left for chores.
    """

    def submit[**P, T](
        self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        if lane := LANE.get():
            with suppress(RuntimeError):  # it has closed, and a request's task is finishing up
                return lane.submit(work, *args, **kwargs)
        return super().submit(work, *args, **kwargs)
