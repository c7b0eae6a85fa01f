import re
import subprocess

import pytest

from tests.support.programs import PATH, ROOT, program


@pytest.mark.slow
def test_the_guides_commands_run_as_written(tmp_path):
    program("opa")
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/policy-guide.md").read_text())
    (folder := tmp_path / "app").mkdir()
    done = subprocess.run(
        ["bash", "-eu", "-c", "".join(blocks)],
        cwd=folder,
        env={"PATH": PATH, "HOME": str(tmp_path), "EXEAT_HOME": str(tmp_path / "state")},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("4 passed, 0 failed") == 2
    assert "no findings" in done.stdout
