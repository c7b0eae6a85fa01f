"""The errors that only sandboxes have. The others are the service's."""

from typing import TYPE_CHECKING

from exeat.service.errors import ServiceError
from exeat.terminal import printable
from policies.errors import ExeatError

if TYPE_CHECKING:
    from exeat.sandboxes.client.results import Result

_TAIL = 1000  # characters


class OverLimit(ServiceError):
    """One of the limits in `sandboxes:` would be passed."""

    status, code = 409, "over_limit"


class CommandFailed(ExeatError):
    """A command that was run with `check=True` did not exit with 0."""

    def __init__(self, result: "Result") -> None:
        stopped, said = result.stopped, (result.stderr or result.stdout).strip()[-_TAIL:]
        said = "\n".join(map(printable, said.splitlines()))  # a traceback goes to a terminal
        how = f"was stopped ({stopped})" if stopped else f"exited with {result.exit_code}"
        super().__init__(f"the command {how}{': ' if said else ''}{said}")
        self.args = (result,)  # so that it can be pickled
        self.result = result
