"""The file through which `exeat serve` tells a sandbox how to reach it.

A shell, `docker --env-file` and a split on the first `=` agree only on values that need no
quotes. So settings with spaces in them go into files of their own, which the variables name.
"""

import os
import re
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from exeat.environment import client_environment, git_environment, write_trust_files
from exeat.session import Session
from policies.errors import ExeatError

_PLAIN = re.compile(r"(?:[\w@%+=:,./\[\]-]|(?<=[\w./-])~)*")  # a shell expands ~ at a word's start
_OURS = re.compile(rb"^SSL_CERT_FILE=.*\.d/ca-bundle\.pem$", re.MULTILINE)


class EnvFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.folder = self.path.with_name(f"{self.path.name}.d")
        """For the files that the variables name. The sandbox must see it at this same path."""
        if not _PLAIN.fullmatch(str(self.path)):
            raise ExeatError(
                f"the path {self.path} would need quoting, and an env file can't be quoted",
                "choose an --env-file whose path has no spaces or shell characters",
            )

    def clear(self) -> None:
        """Remove the last run's file, so that its presence means that this run is ready."""
        self._check()
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            # Other programs read their --env-file, so this may well be someone's only `.env`.
            if (start := file.read(65536)).strip() and not _OURS.search(start):
                raise ExeatError(
                    f"{self.path} exists and exeat did not write it, so it was left as it is",
                    "--env-file is written, not read; name a new file",
                )
        self.path.unlink(missing_ok=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, session: Session, proxy_url: str) -> None:
        self._check()
        trust = write_trust_files(self.folder, session.ca_pem, session.config.upstream.ca_file)
        variables = client_environment(proxy_url, trust)
        settings = session.config.client_settings(link.grant for link in session.chain.links)
        variables |= {k: v for k, v in settings.items() if k.isidentifier() and _PLAIN.fullmatch(v)}

        java = self.folder / "java.options"
        _publish(java, variables.pop("JAVA_TOOL_OPTIONS") + "\n")
        variables["JDK_JAVA_OPTIONS"] = f"@{java}"

        if settings := git_environment(session.secrets, session.placeholders.of):
            git = self.folder / "gitconfig"
            _publish(git, _git_config(settings))
            variables["GIT_CONFIG_COUNT"] = "1"
            variables |= {"GIT_CONFIG_KEY_0": "include.path", "GIT_CONFIG_VALUE_0": str(git)}

        variables |= session.placeholders.environment()
        for name, value in variables.items():
            if not _PLAIN.fullmatch(value):
                raise ExeatError(
                    f"the value of {name} would need quoting, and an env file can't be quoted",
                    "give its secret a `shape` with a plain prefix",
                )
        _publish(
            self.path, "".join(f"{name}={value}\n" for name, value in variables.items()), 0o600
        )

    def _check(self) -> None:
        """Never replace a device, or write through a link that a sandbox may have left."""
        for path, is_kind, kind in (
            (self.path, stat.S_ISREG, "file"),
            (self.folder, stat.S_ISDIR, "folder"),
        ):
            with suppress(FileNotFoundError):
                if not is_kind(path.lstat().st_mode):
                    raise ExeatError(
                        f"{path} exists and is not a plain {kind}", "choose another --env-file"
                    )


def _git_config(variables: Mapping[str, str]) -> str:
    """git's GIT_CONFIG_* variables, in the syntax of its files."""
    lines = []
    for number in range(int(variables["GIT_CONFIG_COUNT"])):
        section, *subsection, name = variables[f"GIT_CONFIG_KEY_{number}"].split(".")
        header = f"{section} {_quoted('.'.join(subsection))}" if subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(variables[f'GIT_CONFIG_VALUE_{number}'])}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _publish(path: Path, text: str, mode: int = 0o644) -> None:
    """A reader sees the whole file or none. The sandbox's user may not be ours."""
    with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete_on_close=False) as draft:
        os.fchmod(draft.fileno(), mode)
        draft.write(os.fsencode(text))
        draft.close()
        os.replace(draft.name, path)
