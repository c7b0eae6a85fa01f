"""What of the launcher's files and variables is let into a sandbox."""

import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from exeat.config import Config, load
from exeat.config.model import DEFAULT_FILE
from exeat.desk.inside import PROGRAM
from exeat.links import real, route, within, within_any
from exeat.profiles import Profile
from exeat.runtimes.base import Mount, SandboxSpec
from exeat.runtimes.view import SYSTEM_FOLDERS
from exeat.trust import governing_paths, once_writable
from policies.config import Token
from policies.errors import ExeatError
from policies.model import Model
from tokenizer.vault.settings import VAULT_VARIABLES, vault_files

# How to talk to the user, and which installation of a tool they chose.
PASSED_VARIABLES = re.compile(
    r"TERM|COLORTERM|NO_COLOR|FORCE_COLOR|LANG|LANGUAGE|LC_(ALL|COLLATE|CTYPE|MESSAGES|NUMERIC|TIME)"
    r"|TZ|CI|EDITOR|VISUAL|PAGER"
    r"|VIRTUAL_ENV|CONDA_PREFIX|JAVA_HOME|GOROOT|PYENV_VERSION|RBENV_VERSION|RUSTUP_TOOLCHAIN"
)
BROKER_VARIABLES = (
    *("EXEAT_TOKEN", "EXEAT_TOKEN_FILE"),
    *("EXEAT_ADMIN_TOKEN_FILE", "EXEAT_ADMIN_TOKEN_SHA256"),
)
_PACKAGES = ("exeat", "sidecar", "broker", "tokenizer", "policies")
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_BY_ALL = (*SYSTEM_FOLDERS, Path("/usr/local"), Path("/tmp"), Path("/var/tmp"), Path("/run"))
_SHORTEST_SECRET = 8  # a shorter value turns up in other variables by chance


def sandbox_spec(
    config: Config,
    agent: str,
    mount_options: Iterable[str],
    home: Path,
    environ: Mapping[str, str],
    key: Path | None = None,
    profile: Profile | None = None,
) -> SandboxSpec:
    """The working folder is left out, and `workspace` is None, if it is no place to share."""
    folder = Path.cwd()
    hidden = _secret_paths(config, home, environ)
    if key:
        hidden[key.absolute()] = "the key of the chain's holder"
    secrets = {real(path): what for path, what in hidden.items()}
    for path, what in secrets.items():
        if within(folder, path):
            raise ExeatError(f"the working folder is inside {what}", "run it from somewhere else")
    mode = profile.workspace if profile else "rw"
    workspace = Mount(folder, folder, mode == "rw") if _is_project(folder, environ) else None
    exposed = once_writable(home)
    if workspace:
        if real(entered := environ.get("PWD", folder)) == folder:
            _refuse_planted(Path(entered), exposed, "the working folder", "go there by that name")
        exposed.append(folder)
    beside = config.path.parent if config.path else folder
    written = [
        ("the profile's mount", text, beside) for text in (profile.mounts if profile else ())
    ]
    mounts = {}
    for origin, text, base in (*written, *(("--mount", text, folder) for text in mount_options)):
        mount = _mount(f"{origin} {text}", text, base, exposed, workspace, shown=mode != "isolated")
        _check_exposure(origin, mount, secrets)
        mounts[mount.target] = mount
    workspace = mounts.pop(folder, None if mode == "isolated" else workspace)
    own_home = real(home) / "homes" / config.project / agent
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "homes").mkdir(mode=0o700, exist_ok=True)
    own_home.mkdir(mode=0o700, parents=True, exist_ok=True)
    entries = environ.get("PATH", os.defpath).split(os.pathsep)
    return SandboxSpec(
        own_home,
        workspace,
        tuple(mounts.values()),
        search_path=tuple(Path(entry) for entry in entries if entry.startswith("/")),
        hidden=tuple(hidden),
        read_only=(*governing_paths(config), folder / DEFAULT_FILE, *_installation()),
        helpers=(PROGRAM.parent,),
        python=real(sys.executable),
    )


def sandbox_variables(
    config: Config, options: Iterable[str], environ: Mapping[str, str]
) -> dict[str, str]:
    """The allow-listed variables, and those that `--env` names."""
    sources = dict.fromkeys(VAULT_VARIABLES, "a credential for Vault")
    sources["VAULT_TOKEN"] = "the Vault token"
    for what, secret in config.sources.items():
        if secret.source_variable:
            sources[secret.source_variable] = what
    sources |= {token.env: what for what, token in _tokens(config) if token.env}
    sources |= dict.fromkeys(BROKER_VARIABLES, "a token for the broker")
    variables = {
        name: value
        for name, value in environ.items()
        if PASSED_VARIABLES.fullmatch(name) and name not in sources
    }
    for option in options:
        name, has_value, value = option.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ExeatError("--env takes NAME or NAME=VALUE", "write it like --env DEBUG=1")
        if not has_value and name not in environ:
            raise ExeatError(f"--env {name}: it is not set", f"export it, or write {name}=VALUE")
        variables[name] = value if has_value else environ[name]
        for source, what in sources.items():
            real_value = environ.get(source, "").strip()
            copied = len(real_value) >= _SHORTEST_SECRET and real_value in variables[name]
            if name == source or copied:
                raise ExeatError(
                    f"--env {name} would put {what} in the sandbox",
                    "leave it out: an agent gets a placeholder for each of its `secrets:`",
                )
        if any(name in secret.variables("") for secret in config.secrets.values()):
            raise ExeatError(
                f"--env {name}: that variable is for a secret's placeholder",
                "leave it out, and list the secret in the agent's `secrets:`",
            )
    return variables


def _secret_paths(config: Config, home: Path, environ: Mapping[str, str]) -> dict[Path, str]:
    paths = {home: "exeat's state (EXEAT_HOME)"}
    paths |= dict.fromkeys(vault_files(environ), "a credential for Vault")
    secrets, configs = list(config.sources.items()), [config]
    if config.path != DEFAULT_FILE.absolute() and os.path.isfile(DEFAULT_FILE):
        # This run doesn't use the folder's own configuration, but its secrets are still secrets.
        try:
            configs.append(own := load(DEFAULT_FILE))
        except ExeatError:
            reason = f"{DEFAULT_FILE} can't be loaded, and may name secrets that must be hidden"
            raise ExeatError(reason, "correct it, or move it aside") from None
        secrets += [(n, s) for n, s in own.sources.items() if os.path.isfile(s.source_file or "")]
    for what, secret in secrets:
        if secret.source_file:
            paths[secret.source_file] = f"the source of {what}"
    for each in configs:
        present = (lambda path: True) if each is config else os.path.exists
        paths |= {path: what for what, path in _private_files(each) if present(path)}
    for name in BROKER_VARIABLES:
        if name.endswith("_FILE") and environ.get(name):
            paths[Path(environ[name]).absolute()] = "a token for the broker"
    return paths


def _private_files(config: Config) -> Iterator[tuple[str, Path]]:
    yield from ((what, token.file) for what, token in _tokens(config) if token.file)
    for name in ("service", "gateway", "sandboxes"):
        if tls := getattr(config, name).tls:
            yield f"{name}.tls.key_file", tls.key_file
    if config.service.keys:
        yield "the broker's keys", config.service.keys


def _tokens(config: Config) -> Iterator[tuple[str, Token]]:
    """Wherever in the configuration one is named, so that a new section can't be forgotten."""
    yield from (("the policy's token", token) for token in config.policy.tokens)
    ahead = [(each.name, getattr(config, each.name)) for each in fields(Config)]
    ahead = [each for each in ahead if each[0] not in ("policy", "agents", "secrets")]
    for key, value in ahead:  # grows
        if isinstance(value, Token):
            yield key, value
        elif isinstance(value, str) and key.startswith("stores.") and key.endswith("password"):
            yield key, Token.model_validate(dict([value.split(":", 1)]))
        elif isinstance(value, Model | dict):
            members = value if isinstance(value, dict) else vars(value)
            ahead += [(f"{key}.{name}", each) for name, each in members.items()]
        elif isinstance(value, tuple):
            ahead += [(key, each) for each in value]


def _is_project(folder: Path, environ: Mapping[str, str]) -> bool:
    user_homes = (Path(environ.get("HOME") or "/"), Path(os.path.expanduser(f"~{_user_name()}")))
    return not (
        any(within(real(path), folder) for path in (*user_homes, *_SHARED_BY_ALL))
        or within_any(folder, (Path("/etc"), Path("/proc"), Path("/sys")))
        or folder in (Path("/dev"), Path("/dev/shm"), Path("/home"))
    )


def _user_name() -> str:
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return ""


def _refuse_planted(path: Path, exposed: list[Path], what: str, fix: str) -> None:
    for step in route(path)[:-1]:
        if within_any(step.parent, exposed) and step.is_symlink():
            raise ExeatError(
                f"{what}: {step} is a link that a sandbox could have made",
                f"if you mean {real(path)}, {fix}",
            )


def _mount(
    what: str, text: str, base: Path, exposed: list[Path], workspace: Mount | None, *, shown: bool
) -> Mount:
    """`SRC[:DST][:ro|rw]`. A target that starts with `~` is relative to the sandbox's home."""
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "ro"
    if len(parts) > 2 or not all(parts):
        raise ExeatError(f"{what}: write SRC[:DST][:ro|rw]", "like ../data:/data:ro")
    given = base / os.path.expanduser(parts[0])
    source = route(given)[-1]
    if not source.exists():
        raise ExeatError(f"{what}: {given} does not exist")
    _refuse_planted(given, exposed, what, "name that")
    if len(parts) == 1:
        in_sight = (*SYSTEM_FOLDERS, workspace.source) if workspace and shown else SYSTEM_FOLDERS
        given = Path(os.path.normpath(given))
        target = source if within_any(given, in_sight) else given
    elif parts[1].startswith(("/", "~/")) and ".." not in Path(parts[1]).parts:
        target = Path(os.path.normpath(parts[1].removeprefix("~/")))
    else:
        raise ExeatError(f"{what}: DST must start with / or ~/, and hold no ..")
    if not target.name or within_any(target, _KERNEL_FOLDERS[:2]) or target == Path("/dev"):
        raise ExeatError(f"{what}: {target} is the sandbox's own", "name a folder below it")
    return Mount(source, target, writable=mode == "rw")


def _check_exposure(origin: str, mount: Mount, secrets: dict[Path, str]) -> None:
    if within_any(mount.source, _KERNEL_FOLDERS) and not mount.source.parent.is_relative_to(
        "/dev/shm"
    ):
        raise ExeatError(f"{origin} {mount.source} would expose the host's processes or devices")
    for path, what in secrets.items():
        if within(path, mount.source) or within(mount.source, path):
            raise ExeatError(
                f"{origin} {mount.source} would expose {what}, at {path}",
                "mount only the folders that the command needs, or move that elsewhere",
            )


def _installation() -> list[Path]:
    """The code that the next `exeat` will run, outside any sandbox."""
    paths = [Path(__file__).parents[1] / package for package in _PACKAGES]
    paths += [Path(sys.executable), Path(sys.argv[0]).absolute()]
    for prefix in {sys.prefix, sys.base_prefix}:
        paths += [Path(prefix, part) for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    if site.ENABLE_USER_SITE:
        paths.append(Path(site.getusersitepackages()))
    return [path for path in paths if os.path.exists(path)]
