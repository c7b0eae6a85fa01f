"""The launcher's side of a sandbox that an engine makes."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from exeat.links import real
from exeat.runtimes.base import SandboxSpec
from exeat.runtimes.container import OWN
from exeat.runtimes.namespace.runtime import SOURCE, NamespaceSandbox, entry_arguments
from exeat.runtimes.view import View


class Engine(NamedTuple):
    """A command line, in the order of its parts."""

    options: Sequence[str]
    mount: Sequence[str]
    """Shows `{source}` at `{target}`, read-only. It is repeated for each of init's folders."""
    start: Sequence[str]
    """Runs the program `{init}`, whose arguments follow."""
    environment: Mapping[str, str]


class ContainerSandbox(NamespaceSandbox):
    keeper = "exeat.runtimes.container.keeper"

    def __init__(self, spec: SandboxSpec, view: View | None, engine: Engine) -> None:
        # A venv's copy of Python would look for its library by a path that is not inside.
        python, source = real(getattr(sys, "_base_executable", sys.executable)), real(SOURCE)
        init = entry_arguments("exeat.runtimes.container.init", Path(f"/{OWN}{source}"))
        init += ["array", "exeat.runtimes.resident.loop"] if spec.templates else []
        needed = (python, real(sysconfig.get_path("stdlib")), source / "exeat")
        super().__init__(
            spec,
            view,
            engine=engine.options,
            mount=engine.mount,
            start=engine.start,
            environment=dict(engine.environment),
            init=[f"/{OWN}{python}", *init],
            needed=[os.fspath(path) for path in needed],
            temporary=tempfile.gettempdir(),
            has_image=spec.image is not None,
        )
