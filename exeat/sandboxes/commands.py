"""Checks a command, and gives it the variables of the agent that it runs as."""

import math
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exeat.admission import sandbox_variables
from exeat.config import Config
from exeat.desk.furnishing import furnish, unattached_variables
from exeat.desk.variables import named_proxy
from exeat.runtimes.base import Command
from exeat.sandboxes.execution import check_size
from exeat.sandboxes.terms import WORKSPACE
from exeat.session import Session
from policies.errors import ExeatError

MAX_WORD = 128 * 1024 - 1  # bytes; the kernel's own limit on one argument or variable
MAX_COMMAND = 1 << 20


@dataclass(frozen=True, slots=True)
class Asked:
    argv: Sequence[str]
    timeout: float
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bool = False
    terminal: tuple[int, int] | None = None

    def check(self, config: Config) -> None:
        if isinstance(self.argv, str) or not self.argv or not self.argv[0]:
            raise ExeatError("there is no command to run", 'give its words, like ["ls", "-l"]')
        if not (self.timeout > 0 and math.isfinite(self.timeout)):
            raise ExeatError("a time-out is a number of seconds above 0")
        if self.terminal:
            check_size(*self.terminal)
        settings = [f"{name}={value}" for name, value in self.env.items()]
        try:
            words = [os.fsencode(word) for word in (*self.argv, *settings, self.cwd)]
        except UnicodeError:
            raise ExeatError("a command's words and variables must be valid Unicode") from None
        if any(b"\0" in word for word in words) or any("=" in name for name in self.env):
            raise ExeatError("no word or variable can hold a NUL, nor a variable's name an =")
        sizes = [len(word) + 1 for word in words]
        if max(sizes) > MAX_WORD or sum(sizes) > MAX_COMMAND:
            raise ExeatError(
                f"a command may have {MAX_COMMAND} bytes, and each word or variable {MAX_WORD}",
                "pass long text in a file, or on its input",
            )
        if settings:
            sandbox_variables(config, settings, os.environ)  # for what it refuses

    def as_order(self, config: Config, session: Session | None, proxy: str) -> dict[str, Any]:
        """What the resident is sent."""
        folder = posixpath.normpath(posixpath.join(WORKSPACE, self.cwd))
        variables = {"PWD": folder, "LANG": "C.UTF-8"}
        variables |= {"TERM": "xterm-256color"} if self.terminal else {}
        if session:
            member = session.family.root
            asked = Command((), {**named_proxy(member), **self.env}, {})
            variables |= furnish(asked, member, config).environment
        else:
            variables |= {**unattached_variables(proxy), **self.env}
        order = {"argv": list(self.argv), "environment": variables, "folder": folder}
        return {**order, "terminal": self.terminal}
