"""Declaring routes. Each says who may call it, and its signature says what goes in and out.

    @route("POST", "/v1/things/{id}", to=Role.APPROVER)
    def answer(service: Service, who: Principal, id: str, body: Answer) -> Thing:
        '''One line, for the OpenAPI document.'''

A handler names what it wants: `service`, `who`, `request` (aiohttp's), each part of the path,
`query` and `form` (models), and `body` (`bytes`, or any type that pydantic reads from JSON). It
returns what pydantic can write, None for a 204, or an aiohttp response. A plain function runs on a
thread, and so may call the stores; a coroutine runs on the event loop.
"""

import inspect
import re
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from types import ModuleType
from typing import Any, Literal, get_type_hints

from aiohttp import web
from pydantic import TypeAdapter

from exeat.config.access import Role
from exeat.service.principal import Principal

MAX_BODY = 2**20

type Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
type Face = Literal["broker", "console"]


class Audience(StrEnum):
    SIDECAR = "sidecar"
    ANYONE = "anyone"


ANYONE = (Audience.ANYONE,)
"""With no credential at all. `who` is anonymous, unless a good one came."""
ANY_ROLE = tuple(Role)
SIDECARS = (Audience.SIDECAR, Role.LAUNCHER)
"""A launcher may run a sidecar with its own token. The handler still asks `who.may_run`."""

_GIVEN = {"service", "who", "request", "query", "form", "body"}


@dataclass(frozen=True)
class Route:
    method: Method
    path: str
    to: tuple[Role | Audience, ...]
    handler: Callable[..., Any]
    produces: str
    consumes: str
    max_body: int
    page: bool
    only: Face | None

    def admits(self, who: Principal) -> bool:
        if Audience.ANYONE in self.to:
            return True
        if who.kind == "sidecar":
            return Audience.SIDECAR in self.to
        return any(who.has(role) for role in self.to if isinstance(role, Role))

    def shown_on(self, face: Face) -> bool:
        return self.only in (None, face) and (face == "broker" or Audience.SIDECAR not in self.to)

    @cached_property
    def path_names(self) -> list[str]:
        return re.findall(r"\{(\w+)", self.path)

    @cached_property
    def wants(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.handler).parameters)

    @cached_property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def adapters(self) -> dict[str, TypeAdapter[Any]]:
        """For all that pydantic reads or writes, by parameter, and `return`."""
        return {
            name: TypeAdapter(kind)
            for name, kind in self.types.items()
            if name not in ("service", "who", "request") and not _is_raw(kind)
        }


def route(
    method: Method,
    path: str,
    *,
    to: Role | Audience | Iterable[Role | Audience],
    produces: str = "application/json",
    consumes: str = "application/octet-stream",
    max_body: int = MAX_BODY,
    page: bool = False,
    only: Face | None = None,
) -> Callable[[Callable[..., Any]], Route]:
    """`to` lets in whoever has one of those roles in any team: the handler applies the team.

    `produces` and `consumes` describe a raw reply and a raw body. A `page` is for a browser: it is
    left out of the API's document, and its errors are pages too.
    """
    allowed = (to,) if isinstance(to, Role | Audience) else tuple(to)

    def declare(handler: Callable[..., Any]) -> Route:
        made = Route(method, path, allowed, handler, produces, consumes, max_body, page, only)
        if unknown := set(made.wants) - _GIVEN - set(made.path_names):
            raise TypeError(f"{handler.__name__} asks for {unknown.pop()}, which no route is given")
        return made

    return declare


@dataclass(frozen=True, slots=True)
class Chore:
    work: Callable[[Any], object]
    every: float
    only: Face | None


def chore(*, every: float, only: Face | None = None) -> Callable[[Callable[[Any], object]], Chore]:
    """`work(service)` runs on each replica, `every` so many seconds. A failure is logged."""
    return lambda work: Chore(work, every, only)


@dataclass(frozen=True, slots=True)
class Lifespan:
    work: Callable[[Any], AsyncIterator[None]]
    only: Face | None


def lifespan(
    *, only: Face | None = None
) -> Callable[[Callable[[Any], AsyncIterator[None]]], Lifespan]:
    """`work(service)` runs up to its `yield` before the first request, and on after the last."""
    return lambda work: Lifespan(work, only)


def declared[T](kind: type[T], modules: Iterable[ModuleType]) -> list[T]:
    """Each once, though one module may import another's."""
    found = (each for module in modules for each in vars(module).values() if isinstance(each, kind))
    return list({id(each): each for each in found}.values())


def _is_raw(kind: Any) -> bool:
    return kind in (bytes, type(None)) or (
        isinstance(kind, type) and issubclass(kind, web.StreamResponse)
    )
