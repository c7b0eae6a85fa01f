"""The runtimes, by name. Each is imported only when it is asked for."""

import pkgutil

from exeat.runtimes.base import Runtime
from exeat.spelling import suggest
from policies.errors import ExeatError

DEFAULT_RUNTIME = "namespace"
ENTRY_POINTS = "exeat.runtimes"
# Lightest first.
BUILT_IN = {
    "namespace": "exeat.runtimes.namespace.runtime:NamespaceRuntime",
    "bubblewrap": "exeat.runtimes.container.bubblewrap:BubblewrapRuntime",
    "oci": "exeat.runtimes.container.oci:OciRuntime",
    "gvisor": "exeat.runtimes.gvisor.runtime:GvisorRuntime",
    "qemu": "exeat.runtimes.qemu.runtime:QemuRuntime",
    "none": "exeat.runtimes.unconfined:NoRuntime",
}


def runtime_names() -> list[str]:
    return list(BUILT_IN | _plugins())


def find_runtime(name: str) -> Runtime:
    """Another package can't take a built-in runtime's name."""
    source = BUILT_IN.get(name) or _plugins().get(name)
    if source is None:
        hint = suggest(name, runtime_names(), "runtimes")
        raise ExeatError(f"there is no runtime {name!r}", hint)
    try:
        runtime: Runtime = pkgutil.resolve_name(source)()
        declared = runtime.name, runtime.isolation, runtime.supports
    except Exception as error:
        raise ExeatError(f"can't load the runtime {name} from {source}: {error}") from None
    if declared[0] != name:  # the name goes into every record
        raise ExeatError(f"the runtime {name}, from {source}, calls itself {declared[0]!r}")
    return runtime


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
