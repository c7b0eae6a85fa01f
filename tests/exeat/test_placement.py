"""Choosing a profile and a runtime, on a machine whose runtimes are made up."""

import os
from dataclasses import dataclass, field

import pytest

from broker.minting import mint
from exeat import placement
from exeat.admission import sandbox_spec
from exeat.config import load
from exeat.placement import place, place_sibling
from exeat.runtimes.base import Feature, Isolation
from policies.errors import ExeatError

NOW = 1_800_000_000
AGENTS = """
agents:
  lead: {}
  guest: {parent: lead, trust: unverified}
  helper: {parent: guest, trust: verified}
"""


@dataclass
class Installed:
    name: str
    isolation: Isolation | None
    supports: set
    lacks: list = field(default_factory=list)

    def problems(self):
        return self.lacks


@pytest.fixture
def machine(monkeypatch):
    runtimes = [
        Installed("namespace", Isolation.PROCESS, {Feature.HOST_TOOLS}),
        Installed("oci", Isolation.CONTAINER, {Feature.IMAGE}),
        Installed("qemu", Isolation.VM, {Feature.HOST_TOOLS}),
        Installed("none", None, {Feature.HOST_TOOLS}),
        Installed("plugin", Isolation.KERNEL, {Feature.HOST_TOOLS}),
    ]
    by_name = {runtime.name: runtime for runtime in runtimes}
    monkeypatch.setattr(placement, "runtime_names", lambda: list(by_name))
    monkeypatch.setattr(placement, "find_runtime", by_name.__getitem__)
    return by_name


@pytest.fixture
def configure(tmp_path):
    def configure(text):
        (tmp_path / "exeat.yaml").write_text(f"version: 1\n{text}")
        return load(tmp_path / "exeat.yaml")

    return configure


@pytest.fixture
def placed(machine, configure, tmp_path):
    def placed(text, agent, **asked):
        config = configure(text)
        chain = mint(tmp_path / "state", "p", config.agents, agent, now=NOW)
        return place(config, chain, NOW, **asked)

    return placed


def profile(keys, name="box"):
    return f"profiles: {{{name}: {{version: 2, {keys}}}}}\n"


@pytest.mark.parametrize(
    ("text", "agent", "runtime"),
    [
        ("", "lead", "namespace"),
        ("", "guest", "qemu"),
        ("", "helper", "qemu"),
        ("isolation: {unverified: container}", "guest", "plugin"),
        ("isolation: {unverified: none}", "guest", "namespace"),
        ("isolation: {verified: kernel}", "lead", "plugin"),
        ("isolation: {verified: vm, unverified: process}", "guest", "qemu"),
    ],
)
def test_the_lightest_runtime_that_is_strong_enough_is_chosen(placed, text, agent, runtime):
    assert placed(AGENTS + text, agent).runtime.name == runtime


def test_with_no_runtime_strong_enough_it_says_what_to_install(placed, machine):
    machine["qemu"].lacks = [ExeatError("QEMU is missing", "install qemu-system-x86")]
    with pytest.raises(ExeatError, match=r"(?s)guest is unverified.*vm.*install qemu-system-x86"):
        placed(AGENTS, "guest")


@pytest.mark.parametrize("runtime", ["namespace", "plugin", "none"])
def test_no_named_runtime_gets_under_the_floor(placed, runtime):
    with pytest.raises(ExeatError, match="needs the isolation level vm"):
        placed(AGENTS, "helper", runtime=runtime)
    with pytest.raises(ExeatError, match="needs the isolation level vm"):
        placed(AGENTS + profile(f"runtime: {runtime}"), "helper", profile="box")


def test_a_profile_is_inherited_and_there_is_always_a_ttl(placed, tmp_path):
    text = "agents: {a: {profile: box}, b: {parent: a}, c: {}, d: {ttl: 2d}}\n"
    text += profile("image: ./root")
    box = placed(text, "b")
    assert (box.label, box.runtime.name, box.image) == ("box@2", "oci", str(tmp_path / "root"))
    assert [placed(text, agent).profile.ttl / 3600 for agent in "bcd"] == [8, 8, 48]


@pytest.mark.parametrize(
    ("keys", "asked", "why"),
    [
        ("runtime: qemu", {"runtime": "namespace"}, "has the runtime qemu"),
        ("isolation_level: kernel", {"runtime": "namespace"}, "needs the isolation level kernel"),
        ("runtime: namespace, image: debian", {}, "takes no image"),
        ("workspace: ro", {"runtime": "none"}, "can't enforce"),
        ("memory: 1GB", {"runtime": "none"}, "can't enforce"),
        ("ttl: 1h", {"profile": "bux"}, "did you mean box"),
        ("ttl: ", {}, "ttl is empty"),
        ("memory: 512", {}, "with its unit"),
        ("cpus: nan", {}, "not a number"),
        ("runtime: qemu, isolation_level: vm", {}, "not both"),
    ],
)
def test_nothing_in_a_profile_is_dropped(placed, keys, asked, why):
    with pytest.raises(ExeatError, match=why):
        placed(AGENTS + profile(keys), "lead", **{"profile": "box"} | asked)


@pytest.mark.parametrize(
    "keys", ["runtime: qemu", "isolation_level: vm", "workspace: isolated", "mounts: /srv"]
)
def test_a_sibling_is_refused_if_its_own_profile_cannot_be_kept(placed, configure, keys):
    text = "agents: {a: {}, b: {parent: a, profile: box}}\n" + profile(keys)
    with pytest.raises(ExeatError, match="a sibling can't differ"):
        place_sibling(configure(text), "b", placed(text, "a"))


def test_a_profile_mounts_beside_its_file_and_never_a_secret(configure, tmp_path, monkeypatch):
    for name in ("work", "data", "state"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def spec(keys):
        config = configure(profile(keys))
        environ = {"PATH": os.defpath}
        return sandbox_spec(
            config, "a", [], tmp_path / "state", environ, None, config.profiles["box"]
        )

    isolated = spec("workspace: isolated, mounts: 'data:/data'")
    (mount,) = isolated.shared
    assert (mount.source, str(mount.target), mount.writable) == (tmp_path / "data", "/data", False)
    with pytest.raises(ExeatError, match=r"the profile's mount .* would expose exeat's state"):
        spec("mounts: state")
