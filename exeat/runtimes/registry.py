"""The runtimes, by name."""

from exeat.runtimes.base import Runtime
from exeat.runtimes.namespace.runtime import NamespaceRuntime
from exeat.spelling import suggest
from policies.errors import ExeatError

DEFAULT_RUNTIME = NamespaceRuntime.name
RUNTIMES: dict[str, Runtime] = {NamespaceRuntime.name: NamespaceRuntime()}


def find_runtime(name: str) -> Runtime:
    if name not in RUNTIMES:
        raise ExeatError(f"there is no runtime {name!r}", suggest(name, RUNTIMES, "runtimes"))
    return RUNTIMES[name]
