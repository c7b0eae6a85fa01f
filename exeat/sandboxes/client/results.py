"""What the manager's answers become. A member that a newer manager adds is ignored."""

from dataclasses import dataclass
from typing import Any

from exeat.sandboxes.client.errors import CommandFailed
from exeat.sandboxes.terms import Attachment, SandboxInfo, Snapshot
from exeat.service.errors import Unavailable


@dataclass(frozen=True, slots=True)
class Result:
    exit_code: int
    """As a shell gives it. If stopped: 124 for a time-out, 123 for a budget, or else 137."""
    stdout: str
    stderr: str
    stopped: str | None = None
    """Why exeat ended it: `timeout`, `killed`, `detached`, `hibernated`, `budget_spent`, …"""
    truncated: bool = False
    """Whether the middle of a stream was left out, to keep within `max_output`."""

    def check(self) -> "Result":
        if self.exit_code:
            raise CommandFailed(self)
        return self


class Excerpt:
    """A stream's start and its end, where errors and summaries are, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._head_size, self._tail_size = limit // 2, limit - limit // 2
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_size) > 0:
            del self._tail[:excess]
            self.dropped += excess

    def __str__(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def built[T](kind: type[T], data: Any) -> T:
    try:
        return kind(**{name: data[name] for name in vars(kind)["__dataclass_fields__"]})
    except (KeyError, TypeError):
        raise Unavailable("the manager's answer can't be read", "upgrade exeat") from None


def info_of(data: Any) -> SandboxInfo:
    if isinstance(data, dict):
        data["agents"] = tuple(built(Attachment, each) for each in data.get("agents", ()))
        data["snapshots"] = tuple(built(Snapshot, each) for each in data.get("snapshots", ()))
    return built(SandboxInfo, data)
