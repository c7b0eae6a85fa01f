"""The README's example says what the product does."""

import re

import exeat
from tests.support.programs import ROOT


def test_its_reviewer_may_clone_and_do_no_more(tmp_path, monkeypatch):
    monkeypatch.setenv("EXEAT_HOME", str(tmp_path / "state"))
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "exeat.yaml").write_text(example)
    config = exeat.load_config(tmp_path / "exeat.yaml")
    repository = "https://github.com/acme/app"

    assert not config.warnings
    assert exeat.check(config, "reviewer", "GET", f"{repository}/info/refs?service=git-upload-pack")
    assert exeat.check(config, "lead", "POST", repository, push=["agent/x"])
    assert not exeat.check(config, "reviewer", "POST", repository, push=["agent/x"])
    assert not exeat.check(config, "reviewer", "GET", "https://api.github.com/repos/acme/app")
