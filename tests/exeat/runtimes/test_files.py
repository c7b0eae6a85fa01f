import os
import subprocess
import sys

import pytest

from tests.support.programs import program

TOOL = "#!/bin/sh\necho works\n"


def git(box, *words):
    subprocess.run([program("git"), *words], cwd=box.work, check=True, capture_output=True)


def replace(path, text):
    """As editors and secret rotators do."""
    path.with_name("next").write_text(text)
    path.with_name("next").chmod(0o666)
    path.with_name("next").replace(path)


def test_only_the_working_folder_and_its_own_folders_are_writable(box):
    box.write("../user/.ssh/id", "key")
    box.write("../beside", "text")
    works = [
        "mkdir a b && touch a/made && mv a/made b",
        "touch ~/kept",
        f"touch /tmp/{box.top.name}-x",
    ]
    fails = [f"touch {folder}/x" for folder in ("", "/usr", "/etc", "/etc/ssl", "/dev", "/home")]
    fails += [f"ls {box.user_home}", f"ls {box.top}/beside", "ls /run/*", "ls /var/lib"]
    fails += ["chmod 666 /dev/null", "echo x > /proc/sys/kernel/hostname", "echo >> /etc/hosts"]
    assert box.succeeding(*works, *fails) == works
    assert (box.work / "b/made").stat().st_uid == box.user
    assert (box.home / "kept").exists()
    assert not os.path.exists(f"/tmp/{box.top.name}-x")


def test_no_file_that_only_root_may_read_is_readable(box):
    script = "find /etc ! -perm -o=r ! -type l -readable -print 2>/dev/null; test -e /etc/shadow"
    done = box.run(script)
    assert (done.stdout, done.returncode) == ("", 1)


@pytest.mark.skipif(os.getuid() != 0, reason="it is about root")
def test_root_is_nobody_to_the_folders_that_it_does_not_lend(own_box):
    tool = own_box.write("../tools/bin/tool", TOOL, 0o755)
    private = own_box.write("../tools/bin/private", "x", 0o600)
    own_box.write("private", "x", 0o600)
    tries = ["tool", "cat private", f"cat {private}"]
    assert own_box.succeeding(*tries, search_path=[tool.parent]) == tries[:2]


@pytest.mark.skipif(os.getuid() != 0, reason="it is about root")
def test_root_says_so_when_it_cannot_become_another_user(own_box):
    # ramfs can't map ids. It is mounted in a namespace that ends with the launcher.
    wrapper = [program("unshare"), "-m", "sh", "-c", 'mount -t ramfs x "$0" && exec "$@"']
    argv = own_box.argv("find /etc -type f ! -perm -o=r -size +0; touch ~/x")
    done = subprocess.run(
        [*wrapper, own_box.home, *argv], cwd=own_box.work, capture_output=True, text=True, input=""
    )
    assert (done.stdout, done.returncode) == ("", 0)
    assert "can't map ids, so the sandbox reads files as root" in done.stderr


def test_mounts_are_read_only_unless_asked(box):
    a, b = box.write("../a/file", "a"), box.write("../b/file", "b")
    mounts = [(a.parent, "/data", False), (b.parent, "cache/b", True), (a, "/etc/app.conf", False)]
    works = ["cat /data/file", "echo new > ~/cache/b/file", "grep a /etc/app.conf"]
    assert box.succeeding(*works, "echo new > /data/file", mounts=mounts) == works
    assert (a.read_text(), b.read_text()) == ("a", "new\n")


def test_a_link_left_in_the_home_does_not_steer_a_mount(box):
    (box.home / "cache").symlink_to(box.top)
    done = box.run("true", mounts=[(box.write("../a/file").parent, "cache/b", True)])
    assert done.returncode == 2
    assert "/home/exeat/cache/b" in done.stderr
    assert not (box.top / "b").exists()


def test_a_protected_file_cannot_be_changed_by_any_name_or_moved_aside(box):
    rules = box.write("conf/real/rules.yaml", "rules")
    (box.work / "current").symlink_to("conf/real")
    (box.work / "exeat.yaml").symlink_to("current/rules.yaml")
    os.link(rules, box.work / "other-name")
    fails = [f"echo x >> {name}" for name in ("exeat.yaml", "other-name", "conf/real/rules.yaml")]
    fails += [f"mv {name} aside" for name in ("exeat.yaml", "current", "conf", "conf/real")]
    fails += ["ln -sfn /tmp current", "rm exeat.yaml", "ln conf/real/rules.yaml third"]
    works = ["cat exeat.yaml", "touch conf/beside"]
    assert box.succeeding(*fails, *works, read_only=[box.work / "exeat.yaml"]) == works
    assert (box.work / "exeat.yaml").read_text() == "rules"


def test_git_works_but_its_hooks_and_configuration_are_read_only(box):
    git(box, "init", "--template=")  # with no hooks folder
    git(box, "config", "core.hooksPath", "scripts/hooks")
    box.write("scripts/hooks/pre-push")
    box.write(".git/modules/vendor/lib/HEAD")
    box.write("vendor/lib/.git", "gitdir: ../../.git/modules/vendor/lib")
    fails = [
        f"touch {top}/hooks/pre-commit" for top in (".git", ".git/modules/vendor/lib", "scripts")
    ]
    fails += ["git config core.fsmonitor x", "mv .git aside", "rmdir .git/hooks"]
    fails += ["echo > vendor/lib/.git", "mv vendor aside"]
    works = ["git add scripts && git -c user.name=A -c user.email=a@a.test commit -m Start"]
    assert box.succeeding(*fails, *works) == works
    assert (box.work / ".git/hooks").is_dir()


def test_git_cannot_be_left_pointing_at_another_folders_hooks(box):
    git(box, "init")
    box.output("echo ../other > .git/commondir; chmod a-w .git")
    (box.work / ".git").chmod(0o755)
    assert not (box.work / ".git/commondir").exists()


def test_mounting_git_by_name_makes_it_writable(own_box):
    git(own_box, "init")
    folder = own_box.work / ".git"
    own_box.output("git config user.name A", mounts=[(folder, folder, True)])
    assert "name = A" in (folder / "config").read_text()


def test_protection_returns_after_the_host_replaces_the_file(box):
    rules = box.write("exeat.yaml", "old")
    script = "echo up; read x; until ! test -w exeat.yaml; do sleep 0.01; done; cat exeat.yaml"
    process = box.start(script, read_only=[rules])
    assert process.stdout.readline() == "up\n"
    replace(rules, "new")
    assert process.communicate("\n", timeout=20)[0] == "new"


def test_secrets_and_state_in_the_working_folder_are_hidden_by_every_name(box):
    token = box.write("keys/token", "s3cret", 0o600)
    os.link(token, box.work / "copy")
    state = box.write(".state/ledger", "s3cret").parent
    script = "mv keys aside; mv .state aside; touch .state/x; grep -r s3cret .; ls -A . .state"
    done = box.run(script, hidden=[token, state, state / "ledger"])
    assert done.stdout.split() == [".:", ".state", "copy", "keys", ".state:"]
    assert "keep secrets outside" in done.stderr


def test_the_sandbox_ends_if_a_hidden_secret_is_replaced(box):
    token = box.write("token", "old")
    process = box.start("echo up; sleep 30; cat token", hidden=[token])
    assert process.stdout.readline() == "up\n"
    replace(token, "new")
    output, errors = process.communicate(timeout=20)
    assert (output, process.returncode) == ("", 2)
    assert "token was replaced or removed, so the sandbox was ended" in errors


def test_a_secret_beside_tools_stays_hidden_through_rotation(box):
    tool = box.write("../user/bin/tool", TOOL, 0o755)
    token = box.write("../user/bin/token", "old")
    script = f"tool; read x; cat {token}"
    process = box.start(script, hidden=[token], search_path=[tool.parent])
    assert process.stdout.readline() == "works\n"
    replace(token, "new")
    assert process.communicate("\n")[0] == ""


def test_a_secret_behind_a_link_stays_hidden_when_the_link_moves(own_box):
    tool = own_box.write("../user/bin/tool", TOOL, 0o755)
    own_box.write("../user/bin/v1/token", "s3cret")
    (tool.parent / "current").symlink_to("v1")
    script = f"tool; read x; grep -r s3cret {tool.parent}"
    hidden = [tool.parent / "current/token"]
    process = own_box.start(script, hidden=hidden, search_path=[tool.parent])
    assert process.stdout.readline() == "works\n"
    own_box.write("../user/bin/v2/token", "s3cret")
    assert process.communicate("\n")[0] == ""


@pytest.mark.skipif(os.getuid() != 0, reason="it takes a private copy of /etc")
def test_dns_works_when_resolv_conf_is_a_link(own_box):
    script = (
        'cp -a /etc "$0" && ln -sf ../run/resolve/stub.conf "$0/resolv.conf" && '
        'mount --bind "$0" /etc && exec "$@"'
    )
    wrapper = [program("unshare"), "-m", "sh", "-c", script, own_box.top / "etc"]
    argv = own_box.argv("cat /etc/resolv.conf; getent hosts db.test")
    output = subprocess.check_output([*wrapper, *argv], cwd=own_box.work, text=True, input="")
    assert output.split() == ["nameserver", "127.0.0.1", "198.18.0.7", "db.test"]


def test_a_secret_that_the_sandbox_could_create_is_refused(own_box):
    done = own_box.run("true", hidden=[own_box.work / "missing"])
    assert done.returncode == 2
    assert "the sandbox could create" in done.stderr


def test_the_users_tools_work_without_the_credentials_beside_them(box):
    user = box.user_home
    for name in (".cargo/bin/a", ".nvm/versions/node/v1/bin/b", ".local/share/pipx/venvs/c/bin/c"):
        box.write(user / name, TOOL, 0o755)
    box.write(user / ".local/share/pipx/venvs/c/pyvenv.cfg")
    box.write(user / ".local/bin/d", TOOL, 0o755)
    (user / ".local/bin/c").symlink_to(user / ".local/share/pipx/venvs/c/bin/c")
    (user / "node").symlink_to(".nvm/versions/node/v1")
    for name in (
        ".cargo/credentials.toml",
        ".nvm/.npmrc",
        ".nvm/versions/node/v1/etc/npmrc",
        ".local/share/keyrings/login",
        ".local/share/pipx/venvs/c/pip.conf",
        ".netrc",
    ):
        box.write(user / name, "s3cret")
    box.write(user / "script", TOOL, 0o755)
    folders = [user / ".cargo/bin", user / "node/bin", user / ".local/bin", user]
    output = box.output(f"a && b && c && d && ! grep -r s3cret {user}", search_path=folders)
    assert output == "works\n" * 4


def test_links_that_a_sandbox_made_on_path_show_it_nothing(own_box):
    key = own_box.write("../user/private/key", "s3cret", 0o755)
    own_box.write(".venv/bin/tool", TOOL, 0o755)
    (own_box.work / ".venv/bin/key").symlink_to(key)
    (own_box.work / "bin").symlink_to(key.parent)
    folders = [own_box.work / ".venv/bin", own_box.work / "bin"]
    assert own_box.succeeding("tool", f"cat {key}", search_path=folders) == ["tool"]


def test_a_venv_in_the_working_folder_finds_its_python(own_box):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", own_box.work / ".venv"], check=True
    )
    assert own_box.output(".venv/bin/python -c 'import ssl; print(1)'") == "1\n"
