import os

import pytest

from exeat.config import load
from tests.support.programs import PATH


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    """The home of a user who has no settings, and who works in a folder beside it."""
    for name in os.environ:
        if name.lower().startswith(("pip_", "npm_config_", "xdg_", "apt_")):
            monkeypatch.delenv(name)
    for name in ("user", "work"):
        (tmp_path / name).mkdir(exist_ok=True)
    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "user"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "exeat.yaml").write_text(f"version: 1\n{text}")
        return load(tmp_path / "exeat.yaml")

    return read
