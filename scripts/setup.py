"""Install what the Makefile needs into `.tools/`, starting from any Python with pip.

    setup.py venv [EXTRA]    a Python of 3.12 or later, with exeat installed in editable form
    setup.py programs        the programs that the tests drive, from conda-forge

Nothing outside `.tools/` is touched. This file runs on old Pythons, so it keeps to their syntax.
"""

from __future__ import annotations

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
PYTHON = "python=3.14"
NEW_ENOUGH = "import sys, ssl, sqlite3, ensurepip; sys.exit(sys.version_info < (3, 12))"


def run(*command: str | Path) -> None:
    subprocess.run([str(word) for word in command], check=True, cwd=ROOT)


def conda_install(prefix: Path, specs: list[str]) -> None:
    """Install conda-forge packages with py-rattler, which pip can fetch."""
    installer = TOOLS / "rattler"
    if not (installer / "rattler").is_dir():
        run(sys.executable, "-m", "pip", "install", "-q", "--target", installer, "py-rattler")
    sys.path.insert(0, str(installer))
    from rattler import VirtualPackage, install, solve

    async def solve_and_install() -> None:
        records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
        await install(records, target_prefix=prefix, show_progress=False)

    print(f"installing {', '.join(specs)}", flush=True)
    asyncio.run(solve_and_install())


def find_python() -> str:
    installed = TOOLS / "python" / "bin" / "python3"
    for name in (str(installed), sys.executable, "python3.14", "python3.13", "python3.12"):
        path = shutil.which(name)
        # Version managers leave shims on PATH that exist but refuse to run.
        if path and subprocess.run([path, "-c", NEW_ENOUGH], capture_output=True).returncode == 0:
            return path
    conda_install(TOOLS / "python", [PYTHON])
    return str(installed)


def make_venv(extra: str = "") -> None:
    python = TOOLS / "venv" / "bin" / "python"
    if not python.exists():
        run(find_python(), "-m", "venv", TOOLS / "venv")
    run(python, "-m", "pip", "install", "-q", "-e", f".[{extra}]" if extra else ".")


def install_programs() -> None:
    lines = (ROOT / "scripts" / "programs.txt").read_text().splitlines()
    specs = [line.partition("#")[0].strip() for line in lines]
    conda_install(TOOLS / "programs", [spec for spec in specs if spec])


if __name__ == "__main__":
    if sys.argv[1:2] == ["venv"]:
        make_venv(*sys.argv[2:3])
    elif sys.argv[1:] == ["programs"]:
        install_programs()
    else:
        sys.exit(__doc__)
