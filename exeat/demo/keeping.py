"""What the demo leaves for `exeat console --demo`: a state folder of its own, inside the user's."""

import shutil
import tempfile
from pathlib import Path

from broker.home import private_folder
from exeat.home import state_home
from policies.errors import ExeatError


def keep(workspace: Path, home: Path) -> None:
    """In place of the last run's."""
    own = private_folder(state_home())
    with tempfile.TemporaryDirectory(dir=own, prefix="demo-") as scratch:
        new = Path(scratch, "new")
        shutil.copytree(workspace, new / "app", symlinks=True)
        shutil.copytree(home, new / "state", symlinks=True)
        if (own / "demo").exists():
            (own / "demo").rename(Path(scratch, "old"))
        new.rename(own / "demo")


def kept() -> tuple[Path, Path]:
    """Its configuration and its state folder."""
    folder = state_home() / "demo"
    if not folder.is_dir():
        raise ExeatError("the demo has left nothing to show", "run `exeat demo` first")
    return folder / "app/exeat.yaml", folder / "state"
