"""Which of the user's folders the programs on PATH need.

Credentials lie beside tools: `~/.cargo/credentials.toml`, a venv's `pip.conf`, the keyrings in
`~/.local/share`. So an installation is taken part by part, and whole only when it is known.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from exeat.links import real, route, within, within_any

# What a version manager needs from its folder, by the folder's name without a leading dot.
_MANAGERS = {
    "asdf": ("bin", "shims", "installs", "plugins", "lib"),
    "mise": ("shims", "installs", "plugins"),
    "nodenv": ("bin", "shims", "versions", "version", "libexec", "plugins", "nodenv.d"),
    "nvm": ("versions", "alias", "nvm.sh", "nvm-exec"),
    "pyenv": ("bin", "shims", "versions", "version", "libexec", "plugins", "pyenv.d"),
    "rbenv": ("bin", "shims", "versions", "version", "libexec", "plugins", "rbenv.d"),
    "volta": ("bin", "tools"),
}
_MANAGER_VARIABLES = {
    "asdf": "ASDF_DATA_DIR",
    "mise": "MISE_DATA_DIR",
    "nvm": "NVM_DIR",
    "pyenv": "PYENV_ROOT",
    "volta": "VOLTA_HOME",
}
# A file that shows its folder to be one installation and nothing else: conda, a JDK, Go, Homebrew.
_WHOLE = ("conda-meta", "lib/jrt-fs.jar", "pkg/tool", "Cellar")
_LIBRARIES = ("lib", "lib64", "libexec")
_PYTHON_OR_NODE = ("bin", *_LIBRARIES, "include", "share", "ssl", "pyvenv.cfg")
_CREDENTIALS = (".condarc", "condarc", ".npmrc", "etc/npmrc", "pip.conf")


class Tools:
    """`folders` to show read-only, `links` on the way to them, and `credentials` to hide."""

    def __init__(self, *, system: Iterable[Path], writable: Iterable[Path], home: Path) -> None:
        self.folders: set[Path] = set()
        self.links: dict[Path, Path] = {}
        self.credentials: set[Path] = set()
        self.variables: dict[str, str] = {}
        self._system = tuple(system)
        self._writable = tuple(writable)
        self._crowded = (home / ".local/share", Path("/tmp"), Path("/var/tmp"), Path("/run"))
        self._home = home
        self._seen: set[Path] = set()

    def add_programs(self, folder: Path) -> None:
        """Add a folder that is on PATH."""
        if not os.path.isdir(folder):
            return
        *steps, folder = route(folder)
        if within_any(folder, self._system) or within_any(folder, self._writable):
            self._add_links(steps)
            if not within_any(folder, self._system):
                self._follow_links(folder)
        elif not self._may_be_planted(steps) and any(map(_is_program, _entries(folder))):
            self._add_links(steps)
            self._add_installation(folder)

    def add_rustup(self, environ: Mapping[str, str]) -> None:
        """`~/.cargo/bin` holds only proxies, which look for the toolchains under HOME."""
        rustup = real(environ.get("RUSTUP_HOME") or self._home / ".rustup")
        if os.path.isdir(rustup / "toolchains"):
            self._add_parts(rustup, ("toolchains", "settings.toml", "update-hashes"))
            self.variables["RUSTUP_HOME"] = str(rustup)

    def _add_installation(self, programs: Path) -> None:
        if programs in self._seen:
            return
        self._seen.add(programs)
        prefix = programs.parent
        for folder in programs.parents:
            if parts := _MANAGERS.get(manager := folder.name.removeprefix(".")):
                self._add_parts(folder, parts)
                if manager in _MANAGER_VARIABLES:
                    self.variables[_MANAGER_VARIABLES[manager]] = str(folder)
        if programs.name in ("bin", "sbin", "condabin") and prefix != self._home:
            self.credentials.update(prefix / name for name in _CREDENTIALS)
            if _has_any(prefix, _WHOLE):
                self._add(prefix)
            elif _is_python_or_node(prefix):
                self._add_parts(prefix, _PYTHON_OR_NODE)
            else:
                self._add_parts(prefix, _LIBRARIES)
        self._add(programs)
        self._follow_links(programs)

    def _follow_links(self, programs: Path) -> None:
        """pipx, npm, uv and every venv put a link on PATH and the program elsewhere."""
        for entry in _entries(programs):
            if not entry.is_symlink() or "/" not in os.readlink(entry) or not _is_program(entry):
                continue
            *steps, program = route(Path(entry))
            prefix = program.parent.parent
            installed = program.parent.name == "bin" and (
                _has_any(prefix, _WHOLE) or _is_python_or_node(prefix)
            )
            if within_any(program, self._system) or within_any(program, self.folders):
                pass
            elif installed:
                self._add_installation(program.parent)
            elif self._may_be_planted(steps):
                continue
            elif "node_modules" in program.parts:
                self._add(Path(*program.parts[: program.parts.index("node_modules") + 1]))
            elif program.parent.name == "bin":
                self._add_installation(program.parent)
            else:
                self._add(program)
            self._add_links(steps)

    def _may_be_planted(self, steps: list[Path]) -> bool:
        """A link that an earlier sandbox made must not choose what this one sees."""
        return any(within_any(step, self._writable) and step.is_symlink() for step in steps)

    def _add_links(self, steps: list[Path]) -> None:
        self.links |= {step: step.readlink() for step in steps if os.path.islink(step)}

    def _add_parts(self, prefix: Path, names: Iterable[str]) -> None:
        for part in (prefix / name for name in names):
            if os.path.islink(part):
                self._add_links([part])
            elif os.path.exists(part):
                self._add(part)

    def _add(self, path: Path) -> None:
        if not (
            within_any(path, self._system)
            or within_any(path, self._writable)
            or any(within(crowded, path) for crowded in self._crowded)
        ):
            self.folders.add(path)


def _is_python_or_node(prefix: Path) -> bool:
    if prefix.name == ".local":  # shared by many programs, and `share` holds their data
        return False
    if _has_any(prefix, ("pyvenv.cfg", "lib/node_modules")):
        return True
    return any(entry.name.startswith(("python3", "pypy3")) for entry in _entries(prefix / "lib"))


def _has_any(folder: Path, names: Iterable[str]) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in names)


def _is_program(entry: os.DirEntry[str]) -> bool:
    return os.path.isfile(entry) and os.access(entry, os.X_OK)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
