"""The variables and files that a sandbox starts with, whether a person or an agent asked for it."""

import hashlib
import os
import shlex
import sys
from pathlib import Path

from exeat.config import Config
from exeat.desk import inside
from exeat.desk.family import Member
from exeat.desk.variables import git_settings
from exeat.environment import SYSTEM_BUNDLES, TrustFiles, client_environment, write_trust_files
from exeat.links import real, within_any
from exeat.runtimes.base import Command
from exeat.runtimes.view import SYSTEM_FOLDERS

_TRUST_INSIDE = TrustFiles.inside(Path("/etc/exeat-ca"))


def furnish(asked: Command, member: Member, config: Config) -> Command:
    caller = member.caller
    placeholders = caller.placeholders.environment()
    # Only with a brokered login: libpq then checks certificates even under sslmode=require.
    libpq = {"PGSSLROOTCERT": str(_TRUST_INSIDE.bundle)} if "PGPASSWORD" in placeholders else {}
    variables = {
        **client_environment(f"http://{member.address}", _TRUST_INSIDE),
        **config.client_settings(link.grant for link in caller.chain.links),
        **git_settings(caller, config),
        **libpq,
        **asked.environment,
        **placeholders,
    }
    return Command(asked.argv, variables, asked.files)


def unattached_variables(address: str) -> dict[str, str]:
    """With no agent every request is refused, and through the proxy it is told why."""
    return client_environment(f"http://{address}", _TRUST_INSIDE)


def sandbox_files(ca_pem: bytes, config: Config, home: Path) -> dict[Path, bytes]:
    return trust_files(ca_pem, config, home) | _inside_program()


def trust_files(ca_pem: bytes, config: Config, home: Path) -> dict[Path, bytes]:
    extra_ca = config.upstream.ca_file
    key = hashlib.sha256(os.fsencode(extra_ca or "")).hexdigest()[:16]
    cached = write_trust_files(home / "cache" / f"roots-{key}", ca_pem, extra_ca)
    # Over the system's too, for programs that read no variable or are given none.
    systems = (real(path) for path in SYSTEM_BUNDLES if path.is_file())
    bundles = [_TRUST_INSIDE.bundle, *(p for p in systems if within_any(p, SYSTEM_FOLDERS))]
    files = dict.fromkeys(bundles, cached.bundle.read_bytes())
    return files | {_TRUST_INSIDE.java_store: cached.java_store.read_bytes()}


def _inside_program() -> dict[Path, bytes]:
    """`exeat` for the sandbox, which may not see the place where exeat is installed."""
    source, library = Path(__file__).parents[2], inside.PROGRAM.parents[1] / "lib"
    start = (
        f"import sys; sys.path.append('{library}'); "
        "from exeat.desk.inside import main; sys.exit(main())"
    )
    python = shlex.join([str(real(sys.executable)), "-ISB", "-X", "utf8", "-c", start])
    files = {library / name: (source / name).read_bytes() for name in inside.MODULES}
    return files | {inside.PROGRAM: os.fsencode(f'#!/bin/sh\nexec {python} "$@"\n')}
