"""What one sandbox leaves in the working folder must not loosen the next."""

import subprocess

from tests.support.programs import program

TOOL = "#!/bin/sh\n"


def test_a_read_only_working_folders_links_show_nothing(own_box):
    secret = own_box.write("../user/other/.env", "s3cret")
    own_box.write("../user/other/build.sh", TOOL, 0o755)
    own_box.output(f"mkdir .venv && ln -s {secret.parent} .venv/bin")
    assert own_box.succeeding("true", f"cat {secret}", workspace_writable=False) == ["true"]


def test_a_link_does_not_show_an_installation_inside_the_state(own_box):
    notes = own_box.write("../state/homes/other/lib/notes", "s3cret")
    own_box.write("../state/homes/other/pyvenv.cfg")
    tool = own_box.write("../state/homes/other/bin/tool", TOOL, 0o755)
    own_box.output(f"mkdir -p .venv/bin && ln -s {tool} .venv/bin/tool")
    assert own_box.succeeding("true", f"cat {notes}", hidden=[own_box.top / "state"]) == ["true"]


def test_moving_head_aside_does_not_free_the_hooks(own_box):
    subprocess.run([program("git"), "init", "-q"], cwd=own_box.work, check=True)
    own_box.output("mv .git/HEAD .git/aside")
    tries = ["mv .git/aside .git/HEAD", "touch .git/hooks/pre-commit", "echo >> .git/config"]
    assert own_box.succeeding(*tries) == tries[:1]


def test_a_link_in_git_does_not_make_the_launcher_write_elsewhere(own_box):
    subprocess.run([program("git"), "init", "-q"], cwd=own_box.work, check=True)
    head = own_box.write("../user/deep/HEAD")
    own_box.output(f"ln -s {own_box.user_home} .git/modules")
    own_box.output("true")
    assert list(head.parent.iterdir()) == [head]
