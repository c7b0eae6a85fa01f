"""Settings of the whole interpreter, which are for the `exeat` program alone to make."""

import atexit
import gc
import os
import sys
from contextlib import suppress

FIRST_COLLECTION, LATER_COLLECTIONS = 150_000, 20_000  # new objects; a start makes about 110,000

_exit_code: int | None = None


def prepare() -> None:
    # Searching the imported modules for garbage, as they load and again at exit, finds none and
    # takes a sixth of a short command's time.
    gc.set_threshold(FIRST_COLLECTION)
    gc.callbacks.append(_collect_as_usual)
    atexit.register(_leave)  # the first to be registered runs last
    sys.unraisablehook = _unraisable


def ending(code: int) -> int:
    """The program is about to exit with `code`."""
    global _exit_code
    _exit_code = code
    return code


def _leave() -> None:
    """Skip the interpreter's teardown, in which freeing wasmtime's objects can crash ctypes."""
    gc.freeze()
    if _exit_code is not None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(_exit_code)


def _collect_as_usual(_phase: str, _info: dict[str, int]) -> None:
    gc.set_threshold(LATER_COLLECTIONS)
    gc.callbacks.remove(_collect_as_usual)


def _unraisable(report: "sys.UnraisableHookArgs") -> None:
    # `ssl` reports a server name that is not ASCII in this way, before it fails the handshake.
    # That is recorded as a refusal, and a sandbox must not be able to flood the log with it.
    frames = report.exc_traceback
    in_ssl = frames is not None and frames.tb_frame.f_globals.get("__name__") == "ssl"
    if not (in_ssl and report.exc_type is UnicodeDecodeError):
        sys.__unraisablehook__(report)
