"""Checks an `Order`, and makes the record of the sandbox that answers it."""

import json
import re
import time
from typing import get_args

from exeat.config import Config
from exeat.placement import Placement, find_profile
from exeat.sandboxes.store import ID, Record
from exeat.sandboxes.terms import Order, Scope, Visibility
from policies.errors import ExeatError
from policies.model import NAME_PATTERN
from policies.units import format_duration

MAX_TEXT = 256  # characters, of a key, an owner or a team


def check_name(name: str | None, what: str) -> None:
    if name is not None and not re.fullmatch(NAME_PATTERN, name):
        hint = "use up to 64 letters, digits, dots, hyphens and underscores"
        raise ExeatError(f"{name[:80]!r} is not a name for a {what}", hint)


def check_order(order: Order) -> None:
    check_name(order.name, "sandbox")
    if ID.fullmatch(order.name or ""):  # or it would get the calls for a sandbox that has gone
        raise ExeatError(f"the name {order.name} looks like an id", "put a word before it")
    for what, text in {"key": order.key, "owner": order.owner, "team": order.team or ""}.items():
        if len(text) > MAX_TEXT or not text.isprintable():
            raise ExeatError(f"a sandbox's {what} is at most {MAX_TEXT} printable characters")
    for what, known in (("visibility", Visibility), ("scope", Scope)):
        value, allowed = getattr(order, what), get_args(known.__value__)
        if value not in allowed and (value, what) != (None, "scope"):
            raise ExeatError(f"there is no {what} {value!r}", f"use one of {', '.join(allowed)}")
    needs = {
        "a task needs its agent": order.task is not None and order.agent is None,
        "the visibility team needs a team": order.visibility == "team" and not order.team,
        "a key needs a scope": order.key and order.scope is None,
        "the scope conversation needs a key": order.scope == "conversation" and not order.key,
        "the scope agent needs an agent": order.scope == "agent" and order.agent is None,
    }
    if unmet := [need for need, is_unmet in needs.items() if is_unmet]:
        raise ExeatError(unmet[0])


def slot_of(order: Order) -> str | None:
    """Orders with one slot get one sandbox. A user's keys never lead to another user's."""
    whose: dict[str, list[str | None]] = {
        "conversation": [order.owner],
        "user": [order.owner],
        "agent": [order.team, order.agent],
        "shared": [order.team],
    }
    return order.scope and json.dumps([order.scope, *whose[order.scope], order.key])


def life_of(order: Order, config: Config, profile: str | None) -> int:
    """A profile's default, of a few hours, is for `exeat run`. Here it would lose people's work."""
    chosen = find_profile(config, profile)
    longest = chosen.ttl if "ttl" in chosen.model_fields_set else config.sandboxes.ttl
    if order.ttl is not None and not 0 < order.ttl <= longest:
        setting = f"profiles.{profile}" if "ttl" in chosen.model_fields_set else "sandboxes"
        reason = f"this sandbox's ttl must be between a second and {format_duration(longest)}"
        raise ExeatError(reason, f"ask for less, or raise {setting}.ttl")
    return order.ttl or longest


def new_record(order: Order, identifier: str, placement: Placement, life: int) -> Record:
    now = time.time()
    return Record(
        id=identifier,
        name=order.name or identifier,
        owner=order.owner,
        team=order.team,
        visibility=order.visibility,
        scope=order.scope,
        key=order.key,
        slot=slot_of(order),
        profile=placement.name,
        runtime=placement.runtime.name,
        isolation=placement.isolation,
        persistence=placement.profile.persistence,
        created_at=now,
        used_at=now,
        expires_at=now + life,
    )
