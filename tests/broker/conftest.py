import pytest


@pytest.fixture
def home(tmp_path):
    return tmp_path / "state ?#%"  # characters that mean something in SQLite's URIs


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr("broker.local.TICK", 0.02)
