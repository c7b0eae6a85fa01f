"""What is loaded is what was vetted, by an `opa` that no sandbox wrote."""

import os

import pytest

from exeat.config import load
from exeat.trust import guarded_disk, require_trusted, sandbox_may_write
from policies.disk import Disk, policy_files
from policies.errors import ExeatError
from policies.policy import Policy


@pytest.mark.parametrize(
    "change",
    [
        lambda org: (org / "a.rego").write_text("package exeat.org # and no more"),
        lambda org: (org / "b.rego").unlink(),
        lambda org: (org / "c.rego").write_text("package exeat.org"),
    ],
    ids=["edited", "deleted", "added"],
)
def test_rego_that_changes_after_its_vetting_is_not_loaded(tmp_path, change):
    (org := tmp_path / "org").mkdir()
    for name in ("a.rego", "b.rego"):
        (org / name).write_text('package exeat.org\ndeny contains "no"')
    (tmp_path / "exeat.yaml").write_text("version: 1\npolicy: {rego: org}")
    config, home = load(tmp_path / "exeat.yaml"), tmp_path / "home"
    disk = guarded_disk(home, require_trusted(config, home))
    assert [len(disk.read(file)) > 0 for file in disk.files(org)] == [True, True]
    change(org)
    with pytest.raises(ExeatError, match=r"changed while the policy was loading|No such file"):
        Policy.load(config.policy, None, disk)


def test_an_opa_that_a_sandbox_could_have_written_is_passed_over(tmp_path, monkeypatch):
    inside, outside, linked = (tmp_path / name for name in ("work/bin", "system", "linked"))
    for folder in (inside, outside):
        folder.mkdir(parents=True)
        (folder / "opa").touch(0o755)
    linked.symlink_to(inside)
    with sandbox_may_write([tmp_path / "work"], tmp_path / "home"):
        pass
    disk = guarded_disk(tmp_path / "home")

    monkeypatch.setenv("PATH", os.pathsep.join(map(str, (inside, linked, outside))))
    assert disk.opa() == str(outside / "opa")
    monkeypatch.setenv("PATH", str(linked))
    with pytest.raises(ExeatError, match="where a sandbox could write"):
        disk.opa()
    monkeypatch.chdir(inside)
    monkeypatch.setenv("PATH", ".:")
    with pytest.raises(ExeatError, match="where a sandbox could write"):
        Disk().opa()


def test_linked_folders_are_followed_once_and_hidden_ones_skipped(tmp_path):
    (tmp_path / "..data/lists").mkdir(parents=True)
    (tmp_path / "..data/lists/data.json").touch()
    (tmp_path / "lists").symlink_to("..data/lists")
    (tmp_path / "loop").symlink_to(".")
    assert policy_files(tmp_path) == [tmp_path / "lists/data.json"]
