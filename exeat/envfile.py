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
from typing import TYPE_CHECKING

from exeat.environment import TrustFiles, client_environment, git_environment, write_trust_files
from policies.errors import ExeatError

if TYPE_CHECKING:
    from exeat.session import Session

_PLAIN = re.compile(r"(?:[\w@%+=:,./\[\]-]|(?<=[\w./-])~)*")  # a shell expands ~ at a word's start
_OURS = re.compile(
    rb"^(SSL_CERT_FILE=.*\.d/ca-bundle\.pem|HTTPS_PROXY=\w+://exeat:exg1-.*)$", re.MULTILINE
)


class EnvFile:
    def __init__(self, path: Path, seen_at: Path | None = None) -> None:
        """`seen_at` is where the sandbox finds `folder`, if not at the same path."""
        self.path = path.absolute()
        self.folder = self.path.with_name(f"{self.path.name}.d")
        """For the files that the variables name."""
        self._seen_at = seen_at or self.folder
        if not _PLAIN.fullmatch(str(named := seen_at or self.path)):
            raise ExeatError(
                f"the path {named} would need quoting, and an env file can't be quoted",
                "choose an --env-file whose path has no spaces or shell characters",
            )

    def clear(self) -> None:
        """Remove the last run's file, so that its presence means that this run is ready."""
        self.prepare()
        self.path.unlink(missing_ok=True)

    def prepare(self) -> None:
        """Raise unless it may be written."""
        self._check()
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            # Other programs read their --env-file, so this may well be someone's only `.env`.
            if (start := file.read(65536)).strip() and not _OURS.search(start):
                raise ExeatError(
                    f"{self.path} exists and exeat did not write it, so it was left as it is",
                    "--env-file is written, not read; name a new file",
                )
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, session: "Session", proxy_url: str) -> None:
        self.fill(
            proxy_url,
            session.ca_pem,
            session.config.upstream.ca_file,
            settings=session.config.client_settings(link.grant for link in session.chain.links),
            git=git_environment(session.secrets, session.placeholders.of),
            placeholders=session.placeholders.environment(),
        )

    def fill(
        self,
        proxy_url: str,
        ca_pem: bytes,
        extra_ca: Path | None,
        *,
        settings: Mapping[str, str],
        git: Mapping[str, str],
        placeholders: Mapping[str, str],
    ) -> None:
        """`git` holds GIT_CONFIG_* variables. Any of `settings` that needs quotes is left out."""
        self._check()
        write_trust_files(self.folder, ca_pem, extra_ca)
        trust = TrustFiles.inside(self._seen_at)
        variables = client_environment(proxy_url, trust)
        variables |= {k: v for k, v in settings.items() if k.isidentifier() and _PLAIN.fullmatch(v)}

        java = self._beside("java.options", variables.pop("JAVA_TOOL_OPTIONS") + "\n")
        variables["JDK_JAVA_OPTIONS"] = f"@{java}"
        if git:
            included = self._beside("gitconfig", _git_config(git))
            variables["GIT_CONFIG_COUNT"] = "1"
            variables |= {"GIT_CONFIG_KEY_0": "include.path", "GIT_CONFIG_VALUE_0": str(included)}
        if proxy_url.startswith("https:"):  # libcurl keeps the proxy's roots apart from the rest
            curl = self._beside(".curlrc", f"proxy-cacert = {_quoted(str(trust.bundle))}\n")
            variables |= {"CURL_HOME": str(curl.parent), "GIT_PROXY_SSL_CAINFO": str(trust.bundle)}

        variables |= placeholders
        for name, value in variables.items():
            if not _PLAIN.fullmatch(value):
                raise ExeatError(
                    f"the value of {name} would need quoting, and an env file can't be quoted",
                    "give its secret a `shape` with a plain prefix",
                )
        _publish(
            self.path, "".join(f"{name}={value}\n" for name, value in variables.items()), 0o600
        )

    def _beside(self, name: str, text: str) -> Path:
        """Returns the file's path in the sandbox."""
        _publish(self.folder / name, text)
        return self._seen_at / name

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
