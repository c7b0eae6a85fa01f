"""Names why a sandbox could not be built, and the narrowest fix."""

import errno
import os
import sys
from pathlib import Path

from policies.errors import ExeatError

_IN_A_CONTAINER = (
    "a container must allow it: for Docker, --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined; "
    "or let the container be the sandbox, with `exeat serve`"
)


def unsupported_platform() -> ExeatError | None:
    system = os.uname()
    if system.sysname == "Linux" and system.machine in ("x86_64", "aarch64"):
        return None
    return ExeatError(
        f"a sandbox needs Linux on x86-64 or ARM64, not {system.sysname} on {system.machine}",
        "use a Linux virtual machine, or put `exeat serve` in front of a sandbox of your own; "
        "`--runtime none` sets the proxy variables and enforces nothing",
    )


def explain(stage: str, number: int, reason: str, settings: Path = Path("/proc/sys")) -> ExeatError:
    def setting(name: str) -> str | None:
        try:
            return (settings / name.replace(".", "/")).read_text().strip()
        except OSError:
            return None

    if stage == "hidden":
        return ExeatError(reason, "keep secrets outside the folders that a sandbox can write")
    if stage == "container":
        return ExeatError(reason, "the engine must be this machine's, and run as the same user")
    if number == errno.ENOSYS:
        return ExeatError(reason, "a sandbox needs Linux 5.12 or later")
    if stage not in ("namespaces", "kernel folders") or number == errno.ENOENT:
        return ExeatError(reason)
    if setting("user.max_user_namespaces") == "0":
        return ExeatError(
            f"{reason}; user namespaces are switched off here, as they are inside a sandbox",
            "on the host, run `sudo sysctl user.max_user_namespaces=15000`",
        )
    if number == errno.ENOSPC:
        return ExeatError(
            f"{reason}; a limit on namespaces has been reached",
            "raise the one that is too low in `sysctl user`",
        )
    if setting("kernel.unprivileged_userns_clone") == "0":
        return ExeatError(
            f"{reason}; only root may create user namespaces here",
            "run `sudo sysctl kernel.unprivileged_userns_clone=1`",
        )
    if setting("kernel.apparmor_restrict_unprivileged_userns") == "1":
        python = os.path.realpath(sys.executable)
        return ExeatError(
            f"{reason}; AppArmor restricts user namespaces here",
            f"allow them for this Python alone: put `abi <abi/4.0>, profile exeat {python} "
            "flags=(unconfined) { userns, }` in /etc/apparmor.d/exeat, and run "
            "`sudo apparmor_parser -r /etc/apparmor.d/exeat`",
        )
    return ExeatError(reason, _IN_A_CONTAINER)
