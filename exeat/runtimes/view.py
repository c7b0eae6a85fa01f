"""Plans what a sandbox sees of the host's files. Nothing is visible unless a step shows it."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from exeat.links import real, route, within, within_any
from exeat.runtimes.base import Mount, SandboxSpec
from exeat.runtimes.steps import Kind, Step
from exeat.runtimes.survey import (
    bound_sockets,
    git_controls,
    git_redirects,
    is_socket,
    other_names,
    survey,
)
from exeat.runtimes.tools import Tools
from policies.errors import ExeatError

SYSTEM_FOLDERS = tuple(
    Path("/", name)
    for name in (
        *("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "etc", "opt"),
        "nix/store",
    )
)
SYSTEM_PATH = tuple(map(Path, ("/usr/local/bin", "/usr/bin", "/bin")))


@dataclass(frozen=True, slots=True)
class View:
    steps: list[Step]
    home: Path
    variables: dict[str, str]
    """PATH, and where the version managers now find their folders."""
    warnings: list[str]
    sockets: frozenset[str] = frozenset()
    """The sources that are sockets, which the user has let in by name."""


def plan_view(spec: SandboxSpec, environ: Mapping[str, str]) -> View:
    user_home = real(environ.get("HOME") or os.path.expanduser("~"))
    tools = _find_tools(spec, user_home, environ)
    system = () if spec.image else SYSTEM_FOLDERS
    shown = [path for path in system if path.is_dir() and not path.is_symlink()]
    shown += [path for path in tools.folders if not within_any(path.parent, tools.folders)]
    home = Path("/home/exeat")
    while any(within(path, home) for path in (user_home, *shown, *(m.source for m in spec.shared))):
        home = home.with_name(f"{home.name}_")
    own = Mount(spec.home, home, writable=True)
    shared = [Mount(m.source, home / m.target, m.writable) for m in spec.shared]
    shown = [path for path in shown if not within_any(path, (m.target for m in shared))]
    plan = _Plan([*(Mount(path, path) for path in shown), *shared])

    for path in shown:
        plan.add(Kind.SHOW if _is_public(path) else Kind.LEND, path, path)
    for mount in (own, *spec.own, *shared):
        # Mounting a system folder must not hand over the files that only root can read.
        public = not mount.writable and within(mount.source, Path("/etc"))
        plan.add(Kind.SHOW if public else Kind.LEND, mount.target, mount.source, mount.writable)
    links = {path: path.readlink() for path in system if path.is_symlink()} | tools.links
    for path, destination in links.items():
        if not within_any(path, (mount.target for mount in plan.mounts)):
            plan.add(Kind.LINK, path, destination)

    sources = [mount.source for mount in shared]
    for path in (*spec.hidden, *other_names(spec.hidden, sources)):
        plan.hide(path)
    for path in (*filter(os.path.exists, tools.credentials), *_private_entries(Path("/etc"))):
        plan.omit(path)
    if within_any(user_home, (Path("/opt"), Path("/usr/home"))):
        plan.omit(user_home)
    # ssh refuses an included file whose owner it doesn't know, and inside that includes root.
    plan.omit(Path("/etc/ssh/ssh_config.d"))
    plan.freeze(Path("/etc"))  # so that the runtime's own files there can't be unseated
    _guard_shared_folders(plan, spec)
    writable = [mount.target for mount in shared if mount.writable]
    for folder in {folder for mount in shared for folder in mount.target.parents}:
        if within_any(folder.parent, writable):  # moved, a sibling would see under the mount
            plan.add(Kind.PIN, folder)

    search_path = [
        path
        for path in spec.search_path
        if within_any(real(path), (mount.target for mount in plan.mounts))
    ]
    folders = dict.fromkeys([*spec.helpers, *search_path, *SYSTEM_PATH])
    variables = {} if spec.image else {"PATH": os.pathsep.join(map(str, folders))}
    sockets = frozenset(str(source) for source in sources if is_socket(source))
    return View(plan.steps(), home, tools.variables | variables, plan.warnings, sockets)


def sibling_view(view: View, listings: Mapping[str, list[str]], *, read_only: bool) -> View:
    """From the plan of a sandbox that is running. A new plan would read what that has written.

    `listings` are the entries that it found in its frozen folders. Any that came later, such as a
    rotated secret, are out of its sight and stay out of the sibling's.
    """
    steps = []
    for step in view.steps:
        if step.target == str(view.home) and step.kind in (Kind.LEND, Kind.SCRATCH):
            steps.append(Step(Kind.SCRATCH, step.target))
        elif within(Path(step.target), view.home):
            continue
        elif step.kind == Kind.OMIT:
            steps.append(Step(Kind.KEEP, step.target, names=tuple(listings.get(step.target, ()))))
        elif step.kind in (Kind.SHOW, Kind.LEND) and step.source in view.sockets:
            steps.append(Step(Kind.BLOCK, step.target))  # what it carries passes no sidecar
        else:
            steps.append(step._replace(writable=step.writable and not read_only))
    return replace(view, steps=steps, warnings=[])


def _find_tools(spec: SandboxSpec, user_home: Path, environ: Mapping[str, str]) -> Tools:
    # Read-only today, the working folder is still what an earlier sandbox or a clone made it.
    written = [*spec.writable, *([spec.workspace.source] if spec.workspace else [])]
    tools = Tools(system=SYSTEM_FOLDERS, writable=written, home=user_home)
    if spec.image:
        return tools
    for folder in spec.search_path:
        tools.add_programs(folder)
    if spec.workspace:
        tools.add_programs(spec.workspace.source / ".venv/bin")  # uv uses it without PATH
    if spec.python:
        tools.add_programs(spec.python.parent)
    tools.add_rustup(environ)
    hidden = [real(path) for path in spec.hidden]  # another agent's home may hold an installation
    tools.folders = {path for path in tools.folders if not within_any(path, hidden)}
    return tools


def _guard_shared_folders(plan: "_Plan", spec: SandboxSpec) -> None:
    # A mount that names the very socket, or `.git` itself, is the user's own choice.
    named = {mount.source for mount in spec.mounts}
    sockets, read_only = bound_sockets(), list(spec.read_only)
    for mount in spec.shared:
        found, submodules = survey(mount.source)
        sockets += found
        if mount.writable and (git := mount.source / ".git") not in named:
            read_only += [*git_controls(git), *submodules]
            for path in git_redirects(git):
                plan.add_wherever(Kind.FORBID, real(path))
    for path in set(sockets) - named:
        plan.block(path)
    for path in (*read_only, *other_names(spec.read_only, spec.writable)):
        plan.protect(path)


class _Plan:
    """Turns a rule about a host path into steps, for each place where that path shows."""

    def __init__(self, mounts: list[Mount]) -> None:
        self.mounts = mounts
        self.warnings: list[str] = []
        self._steps: set[Step] = set()
        self._omitted: dict[Path, set[str]] = defaultdict(set)

    def add(self, kind: Kind, target: Path, source: Path | str = "", write: bool = False) -> None:
        self._steps.add(Step(kind, str(target), str(source), write))

    def add_wherever(self, kind: Kind, path: Path) -> None:
        for _, target in self._places(path):
            self.add(kind, target)

    def block(self, path: Path) -> None:
        self._pin_route(path)  # moved, it would be uncovered in a sibling
        self.add_wherever(Kind.BLOCK, path)

    def protect(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        self._pin_route(path)
        path = real(path)
        for mount in self.mounts:
            if mount.writable and within(mount.source, path):
                self.add(Kind.PROTECT, mount.target)
                self.warnings.append(f"{mount.source} is read-only, because {path} governs exeat")
        for mount, target in self._places(path):
            if mount.writable and os.path.lexists(path):
                self.add(Kind.PROTECT, target)

    def hide(self, path: Path) -> None:
        self._pin_route(path)
        *steps, path = route(path)
        self.omit(path)
        for step in steps:
            # A rotation may point a link at a new file, as Kubernetes does.
            if os.path.islink(step) or not os.path.lexists(step):
                for mount, target in self._places(step):
                    if not mount.writable:
                        self.freeze(target.parent)
        for mount, target in self._places(path):
            if not mount.writable:
                continue
            if not os.path.lexists(path):
                raise ExeatError(
                    f"the sandbox could create {path}, or read it once it appears",
                    f"keep it outside {mount.source}",
                )
            self.add(Kind.HIDE, target)
            if not os.path.isdir(path):
                self.warnings.append(
                    f"{path} is hidden from the sandbox, but only until it is replaced; "
                    f"keep secrets outside {mount.source}"
                )

    def omit(self, path: Path) -> None:
        """Unlike a mount over the file, this outlasts a rotation that renames a new one there."""
        for mount, target in self._places(path):
            if not mount.writable:
                self._omitted[target.parent].add(target.name)
        self._steps -= {step for step in self._steps if step.source == str(path)}

    def freeze(self, folder: Path) -> None:
        """Give the sandbox its own list of the folder's entries, as they are now."""
        self._omitted.setdefault(folder, set())

    def steps(self) -> list[Step]:
        hidden = [Path(step.target) for step in self._steps if step.kind == Kind.HIDE]
        steps = [
            step
            for step in self._steps
            if step.source or not within_any(Path(step.target).parent, hidden)
        ]
        for folder, names in self._omitted.items():
            steps.append(Step(Kind.OMIT, str(folder), names=tuple(sorted(names))))
        # Parents before children, since a mount covers all that was below it.
        return sorted(steps, key=lambda s: (Path(s.target).parts, list(Kind).index(s.kind)))

    def _pin_route(self, path: Path) -> None:
        """Or the sandbox could move a parent aside, and put its own file in the place."""
        for step in route(path)[:-1]:
            for mount, target in self._places(step):
                if mount.writable and os.path.lexists(step):
                    self.add(Kind.PIN, target)

    def _places(self, path: Path) -> Iterator[tuple[Mount, Path]]:
        for mount in self.mounts:
            if path != mount.source and within(path, mount.source):
                target = mount.target / path.relative_to(mount.source)
                if not any(_covers(other, mount, target) for other in self.mounts):
                    yield mount, target


def _covers(upper: Mount, lower: Mount, target: Path) -> bool:
    return within(target, upper.target) and not within(lower.target, upper.target)


def _is_public(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IROTH)


def _private_entries(folder: Path) -> Iterable[Path]:
    for entry in os.scandir(folder):
        with suppress(OSError):
            if not entry.stat(follow_symlinks=False).st_mode & (stat.S_IROTH | stat.S_IXOTH):
                yield Path(entry)
