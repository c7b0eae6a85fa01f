"""Records of what a person did from the command line, each in a journal segment of its own."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from broker.records import encode
from broker.segments import Segments
from broker.writers import Writer
from policies.errors import ExeatError

MAX_REASON = 500


def record_act(home: Path, act: str, members: Mapping[str, object]) -> None:
    """Returns once the record is on the disk and signed."""
    with ExitStack() as stack:
        writer = stack.enter_context(closing(Writer(home)))
        segments = stack.enter_context(closing(Segments(home, writer.id, time.time)))
        segment = segments.start()
        stack.callback(segments.finish, segment)
        segment.append([encode({"type": act, "time": time.time(), **members})])


def checked_reason(reason: str) -> str:
    if len(reason) > MAX_REASON:
        raise ExeatError(f"the reason has {len(reason)} characters", f"keep it to {MAX_REASON}")
    return " ".join(reason.encode(errors="replace").decode().split())
