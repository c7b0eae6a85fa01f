import errno
import subprocess

import pytest

from exeat.runtimes.namespace.problems import explain
from tests.support.programs import program


@pytest.mark.parametrize(
    ("setting", "value", "fix"),
    [
        ("user/max_user_namespaces", "0", "sysctl user.max_user_namespaces="),
        ("kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "userns,"),
        ("kernel/apparmor_restrict_unprivileged_userns", "0", "a container must allow it"),
    ],
)
def test_a_restriction_is_named_with_its_fix(tmp_path, setting, value, fix):
    (tmp_path / setting).parent.mkdir()
    (tmp_path / setting).write_text(f"{value}\n")
    assert fix in explain("namespaces", errno.EPERM, "can't", tmp_path).hint


def test_without_user_namespaces_the_command_does_not_run(own_box):
    # The limit is set in a user namespace of the test's own.
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    argv = own_box.argv("touch ran")
    done = subprocess.run(
        [program("unshare"), "-r", "sh", "-c", script, "sh", *argv],
        cwd=own_box.work,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "user namespaces are switched off" in done.stderr
    assert not (own_box.work / "ran").exists()
