"""Where exeat keeps its state: keys, the ledger, the audit journal and caches."""

import os
from pathlib import Path

from policies.errors import ExeatError


def state_home() -> Path:
    """`EXEAT_HOME`, else `exeat` in the XDG state folder. Absolute, and not created here."""
    try:
        if chosen := os.environ.get("EXEAT_HOME"):
            return Path(chosen).expanduser().absolute()
        state = Path(os.environ.get("XDG_STATE_HOME", ""))
        # The XDG specification says to ignore a relative path.
        return (state if state.is_absolute() else Path.home() / ".local/state") / "exeat"
    except RuntimeError:
        raise ExeatError(
            "this user has no home folder to keep exeat's state in",
            "set EXEAT_HOME to an absolute path",
        ) from None
