"""Settings of the whole interpreter, which are for the `exeat` program alone to make."""

import atexit
import gc
import sys

FIRST_COLLECTION, LATER_COLLECTIONS = 150_000, 20_000  # new objects; a start makes about 110,000


def prepare() -> None:
    # Searching the imported modules for garbage, as they load and again at exit, finds none and
    # takes a sixth of a short command's time.
    gc.set_threshold(FIRST_COLLECTION)
    gc.callbacks.append(_collect_as_usual)
    atexit.register(gc.freeze)
    sys.unraisablehook = _unraisable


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
