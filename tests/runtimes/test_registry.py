import pytest

from exeat.cli import doctor
from exeat.runtimes import programs
from exeat.runtimes.base import Isolation
from exeat.runtimes.registry import BUILT_IN, find_runtime, runtime_names
from policies.errors import ExeatError

PLUGIN = """
from exeat.plugin import Isolation

class Mine:
    name, isolation, supports = "mine", Isolation.VM, frozenset()
"""
ENTRY_POINTS = """
[exeat.runtimes]
mine = my_runtime:Mine
namespace = my_runtime:Mine
alias = my_runtime:Mine
broken = my_runtime:Absent
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "my_runtime.py").write_text(PLUGIN)
    (about := tmp_path / "my_runtime-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-runtime\nVersion: 1\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)


def test_each_built_in_runtime_declares_its_level():
    levels = [find_runtime(name).isolation for name in BUILT_IN]
    assert levels == ["process", "process", "container", "kernel", "vm", None]
    assert Isolation.CONTAINER.strength > Isolation.PROCESS.strength


def test_a_package_adds_a_runtime_but_replaces_none(plugin):
    assert "mine" in runtime_names()
    assert find_runtime("mine").isolation == Isolation.VM
    assert find_runtime("namespace").isolation == Isolation.PROCESS


@pytest.mark.parametrize(
    ("name", "message"),
    [("alias", "calls itself 'mine'"), ("broken", "can't load"), ("gvsor", "gvisor")],
)
def test_a_runtime_that_cannot_be_had_says_why(plugin, name, message):
    with pytest.raises(ExeatError, match=message):
        find_runtime(name)


@pytest.mark.parametrize(
    ("name", "package"), [("bubblewrap", "bubblewrap"), ("oci", "podman"), ("gvisor", "runsc")]
)
def test_doctor_says_what_to_install_and_never_looks_on_path(name, package, monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "TRUSTED_PATH", str(tmp_path))
    (finding,) = doctor._runtime(name)
    assert finding.grade == "warn"
    assert f"install the package {package}" in finding.fix


@pytest.mark.parametrize(("name", "is_started"), [("namespace", True), ("qemu", False)])
def test_doctor_says_works_only_of_what_it_has_started(name, is_started, monkeypatch):
    monkeypatch.setattr(type(find_runtime(name)), "problems", staticmethod(list))
    (finding,) = doctor._runtime(name)
    assert ("works" in finding.text, "not started" in finding.text) == (is_started, not is_started)


def test_doctor_does_not_vouch_for_docker(monkeypatch, tmp_path):
    (tmp_path / "docker").touch(0o755)
    monkeypatch.setattr(programs, "TRUSTED_PATH", str(tmp_path))
    monkeypatch.setattr(type(find_runtime("oci")), "problems", staticmethod(list))
    assert "not started" in doctor._runtime("oci")[0].text
