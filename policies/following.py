"""Keeping a running sidecar's policy true: new bundles, and answers that change with time."""

import asyncio
import time
from collections.abc import Callable

from policies.policy import Policy

TICK = 0.5  # seconds; so that a reload's new `poll` takes hold at once


async def follow(
    current: Callable[[], Policy], adopt: Callable[[Policy], None], note: Callable[[str], None]
) -> None:
    """Runs until cancelled. `adopt` puts a policy in force, and judges open streams again."""
    polled, said = time.monotonic(), current().warnings
    while True:
        await asyncio.sleep(TICK)
        policy = current()
        if time.monotonic() < polled + policy.config.poll:
            continue
        newer, warnings = policy, list[str]()
        if any(source.bundle_url for source in policy.config.sources):
            newer, warnings = await asyncio.to_thread(policy.refreshed)
        polled = time.monotonic()
        if current() is not policy:
            continue  # a reload came meanwhile, and its keys or URL may differ
        try:
            if newer is not policy or policy.changes_alone:
                adopt(newer)
        except Exception as error:  # the next round tries again
            newer, warnings = policy, [*warnings, f"keeping policy {policy.revision}: {error}"]
        if newer is not policy:
            note(f"loaded a new bundle: serving under policy {newer.revision}")
        for warning in warnings:
            if warning not in said:
                note(f"warning: {warning}")
        said = warnings
