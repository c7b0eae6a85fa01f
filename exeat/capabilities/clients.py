"""Asking pip, npm and apt where their registries are.

The answer becomes rules, and the asking runs outside any sandbox. So no program, setting or module
may come from the working folder, or from a folder that a sandbox has been able to write.
"""

import configparser
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from exeat.capabilities.registries import MAX_REGISTRIES, Registry
from exeat.home import state_home
from exeat.links import real, route, within, within_any
from exeat.trust import once_writable

TIMEOUT = 20

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
# A Python without pip usually has the wheel from which it would install one.
_PIP_DEFAULTS = """
import glob, sys, sysconfig
for folder in sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels":
    sys.path += glob.glob(folder + "/pip-*.whl")
from pip._internal.models.index import PyPI
print(PyPI.simple_url, PyPI.file_storage_domain)
"""


def discover(capability: str) -> list[Registry]:
    """Empty if the client is missing, fails or names nothing that is reached over HTTP."""
    ask = {"pypi": _pip, "npm": _npm, "apt": _apt}[capability]
    found: list[Registry] = []
    for fields in ask(_Machine()):
        with suppress(ValueError):  # such as a file: URL
            if (registry := Registry.model_validate(fields)) not in found:
                found.append(registry)
    return found[:MAX_REGISTRIES]


class _Machine:
    """The files and programs that no sandbox can have written."""

    def __init__(self) -> None:
        self.home = Path(os.environ.get("HOME") or "/")
        self._state = state_home()
        self._doubted = [real(self._state), *once_writable(self._state)]
        # A working folder that holds these is never shared with a sandbox.
        if not any(within(real(path), Path.cwd()) for path in (self.home, "/usr/bin", "/etc/apt")):
            self._doubted.append(Path.cwd())
        self.path = os.pathsep.join(filter(self.trusts, _SYSTEM_PATH))

    def trusts(self, path: Path | str) -> bool:
        """Every link on the way counts, and a relative path leads into the working folder."""
        try:
            steps = route(Path(path))
        except OSError:
            return False
        return os.path.isabs(path) and not any(within_any(step, self._doubted) for step in steps)

    def program(self, name: str, folders: Iterable[str]) -> str | None:
        for path in (os.path.join(folder, name) for folder in folders):
            if os.path.isfile(path) and os.access(path, os.X_OK) and self.trusts(path):
                return path
        return None

    def output(self, argv: Sequence[str], **variables: str) -> str:
        """Not from our own environment, where NODE_OPTIONS or PYTHONPATH could name any code."""
        environment = {"PATH": self.path, "HOME": str(self.home), **variables}
        try:
            return subprocess.run(
                argv,
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT,
                check=True,
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.SubprocessError):
            return ""

    def default(self, argv: Sequence[str], **variables: str) -> str:
        """The output of a slow command that reads no settings, kept until its program changes."""
        stamps = [(word, os.stat(word).st_ctime_ns) for word in argv if os.path.isfile(word)]
        key = hashlib.sha256(repr((argv, stamps)).encode()).hexdigest()[:32]
        path = self._state / "cache" / f"client-default-1-{key}"
        with suppress(OSError):
            return path.read_text()
        if answer := self.output(argv, **variables):
            with suppress(OSError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                    file.write(answer)
                os.replace(file.name, path)
        return answer

    def text(self, path: Path | str) -> str:
        if self.trusts(path) and os.path.isfile(path):
            with suppress(OSError):
                return Path(path).read_text(errors="replace")
        return ""


def _pip(machine: _Machine) -> Iterator[dict[str, object]]:
    settings = _pip_settings(machine)
    default, downloads = _pip_defaults(machine)
    urls = [settings.get("index-url") or default, *settings.get("extra-index-url", "").split()]
    for url in urls:
        if default and url.rstrip("/") == default.rstrip("/"):
            yield {"url": url, "downloads": f"https://{downloads}", "addresses": ()}
        else:
            yield {"url": url}


def _pip_settings(machine: _Machine) -> dict[str, str]:
    """In pip's order, less the file of a virtual environment, which is often in a project."""
    environ = os.environ
    system = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = Path(environ.get("XDG_CONFIG_HOME") or machine.home / ".config")
    files = [*(Path(folder, "pip/pip.conf") for folder in system), Path("/etc/pip.conf")]
    named = environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        files = []
    elif machine.text(named):
        files.append(Path(named))
    else:
        files += [machine.home / ".pip/pip.conf", user / "pip/pip.conf"]
    parser = configparser.RawConfigParser(strict=False)
    parser.optionxform = lambda optionstr: optionstr.lower().replace("_", "-")  # type: ignore[method-assign]
    for path in files:
        with suppress(configparser.Error):
            parser.read_string(machine.text(path))
    settings = {}
    for key in ("index-url", "extra-index-url"):
        values = [parser.get(section, key, fallback="") for section in ("install", "global")]
        variable = environ.get(f"PIP_{key.upper().replace('-', '_')}", "")
        settings[key] = variable or values[0] or values[1]
    return settings


def _pip_defaults(machine: _Machine) -> tuple[str, str]:
    """The index, and the separate host of its files."""
    # exeat's own Python is running already, wherever it lies, and no sandbox may write to it.
    for python in filter(None, (sys.executable, machine.program("python3", _SYSTEM_PATH))):
        match machine.default([python, "-I", "-c", _PIP_DEFAULTS]).split():
            case [index, downloads]:
                return index, downloads
    return "", ""


def _npm(machine: _Machine) -> Iterator[dict[str, object]]:
    search = [*os.environ.get("PATH", "").split(os.pathsep), *_SYSTEM_PATH]
    node, npm = machine.program("node", search), machine.program("npm", search)
    own = _npm_builtin(machine, node, npm) if node and npm else {}
    settings = {
        name[11:].lower(): value
        for name, value in os.environ.items()
        if name.lower().startswith("npm_config_") and value
    }
    system = settings.get("globalconfig") or own.get("globalconfig", "")
    for path in (settings.get("userconfig") or machine.home / ".npmrc", system):
        lines = re.findall(
            r"(?m)^\s*((?:@\S+:)?registry)\s*=\s*[\"']?([^\s\"';]+)", machine.text(path)
        )
        settings = dict(lines) | settings
    if url := settings.pop("registry", None):
        yield {"url": url}
    elif "registry" in own:
        yield {"url": own["registry"], "addresses": ()}
    for key, url in settings.items():
        if key.endswith(":registry"):
            yield {"url": url, "scope": key.removesuffix(":registry")}


def _npm_builtin(machine: _Machine, node: str, npm: str) -> dict[str, str]:
    """npm's own registry and the place of its system-wide file, asked with no file to read."""
    path = os.pathsep.join((os.path.dirname(node), machine.path))
    listing = [npm, "config", "get", "--global", "--userconfig=/dev/null", "--logs-max=0"]
    listing += ["--no-update-notifier", "--cache=/dev/null/cache"]
    answers = {
        "globalconfig": machine.default([*listing, "globalconfig"], PATH=path),
        "registry": machine.default(
            [*listing, "--globalconfig=/dev/null/rc", "registry"], PATH=path
        ),
    }
    return {key: answer.strip() for key, answer in answers.items() if answer}


def _apt(machine: _Machine) -> Iterator[dict[str, object]]:
    if not (apt := machine.program("apt-get", _SYSTEM_PATH)):
        return
    named = os.environ.get("APT_CONFIG", "")
    variables = {"APT_CONFIG": named} if machine.text(named) else {}
    argv = [apt, "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    # Or it would spend seconds on building its cache of packages, and as root would write it.
    argv += ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]
    argv += ["-oDir::State::lists=/nonexistent", "-oDir::State::status=/dev/null"]
    for source in dict.fromkeys(machine.output(argv, **variables).split()):
        if source.startswith("mirror+file:"):  # apt-transport-mirror(1)
            mirrors = machine.text(source.removeprefix("mirror+file:").rstrip("/"))
            yield from ({"url": url} for url in re.findall(r"(?m)^https?://\S+", mirrors))
        else:
            yield {"url": source}
