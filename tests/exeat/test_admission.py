from pathlib import Path

import pytest

from exeat import admission
from exeat.admission import sandbox_spec, sandbox_variables
from exeat.config import Config, load
from exeat.runtimes.base import Mount
from exeat.trust import sandbox_may_write
from policies.errors import ExeatError

CONFIG = """
version: 1
secrets:
  one: {source: env:REAL_ONE, env: ONE, hosts: [a.test]}
  two: {source: file:../keys/two, env: TWO, hosts: [a.test]}
agents: {lead: {}, other: {}}
"""
HOST = {"REAL_ONE": "real-value", "VAULT_TOKEN": "vault-value", "COPY": "Bearer real-value"}


@pytest.fixture
def top(tmp_path, monkeypatch):
    for name in ("work", "keys", "data", "user"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/exeat.yaml").write_text(CONFIG)
    (tmp_path / "keys/two").write_text("value")
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path


def spec(top, *mounts, config=None, agent="lead"):
    environ = {"HOME": str(top / "user"), "PATH": "/usr/bin:.:relative"}
    (top / "state/keys").mkdir(parents=True, exist_ok=True)
    return sandbox_spec(config or load(), agent, mounts, top / "state", environ)


def test_only_listed_and_named_variables_pass(top):
    host = HOST | {"TERM": "xterm", "SSH_AUTH_SOCK": "x", "LC_TOKEN": "x", "DEBUG": "1"}
    passed = sandbox_variables(load(), ["DEBUG", "A=b=c"], host)
    assert passed == {"TERM": "xterm", "DEBUG": "1", "A": "b=c"}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("REAL_ONE", "the secret one"),
        ("COPY", "the secret one"),
        ("X=real-value", "the secret one"),
        ("VAULT_TOKEN", "the Vault token"),
        ("VAULT_TOKEN=vault-other", "the Vault token"),
        ("TWO=x", "placeholder"),
        ("UNSET", "not set"),
        ("real-value", "NAME=VALUE"),
    ],
)
def test_a_variable_is_refused_without_showing_its_value(top, option, cause):
    with pytest.raises(ExeatError, match=cause) as refused:
        sandbox_variables(load(), [option], HOST)
    assert "-value" not in str(refused.value)
    assert refused.value.hint


def test_the_forms_of_a_mount(top):
    assert spec(top, "../data", "../data:/d:rw", "../data:~/d").mounts == (
        Mount(top / "data", top / "data"),
        Mount(top / "data", Path("/d"), writable=True),
        Mount(top / "data", Path("d")),
    )
    assert spec(top, ".:ro").workspace == Mount(top / "work", top / "work")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("../keys", "the secret two"),
        ("../keys/two:/token", "the secret two"),
        ("../state/keys", "EXEAT_HOME"),
        ("../user", "Vault"),
        ("/:/host", "would expose"),
        ("/proc:/host", "processes"),
        ("../missing", "does not exist"),
        ("../data:relative", "DST must"),
        ("../data:/", "sandbox's own"),
        ("../data:/a:rx", "SRC"),
        ("link", "a sandbox could have made"),
    ],
)
def test_a_mount_is_refused(top, option, cause):
    (top / "work/link").symlink_to(top / "data")
    with pytest.raises(ExeatError, match=cause):
        spec(top, option)


def test_what_governs_the_next_run_is_read_only_and_secrets_are_hidden(top):
    for config in (load(), Config.ad_hoc(["a.test"])):
        made = spec(top, config=config)
        assert {top / "work/exeat.yaml", Path(admission.__file__).parent} <= set(made.read_only)
        assert {top / "state", top / "keys/two"} <= {path.resolve() for path in made.hidden}
        assert made.search_path == (Path("/usr/bin"),)


def test_each_agent_keeps_its_own_home(top):
    assert spec(top).home == spec(top).home != spec(top, agent="other").home


@pytest.mark.parametrize("folder", ["/", "/etc", "/usr", "/tmp", "../user", ".."])
def test_a_folder_that_holds_too_much_is_not_shared(top, monkeypatch, folder):
    config = load()
    monkeypatch.chdir(folder)
    assert spec(top, config=config).workspace is None


def test_a_link_in_any_folder_that_a_sandbox_wrote_is_not_mounted(top):
    with sandbox_may_write([top / "data"], top / "state"):
        (top / "data/out").symlink_to(top / "user")
    with pytest.raises(ExeatError, match="a sandbox could have made"):
        spec(top, "../data/out:/out:rw")


def test_a_link_cannot_turn_a_mount_into_one_that_lifts_gits_guards(top):
    (top / "work/.git").mkdir()
    (top / "work/docs").symlink_to(".git")
    with pytest.raises(ExeatError, match="a sandbox could have made"):
        spec(top, "docs:/docs")


def test_a_link_that_a_sandbox_made_does_not_choose_the_working_folder(top, monkeypatch):
    with sandbox_may_write([top / "work"], top / "state"):
        (top / "work/api").symlink_to(top / "data")
    monkeypatch.chdir(top / "work/api")
    environ = {"HOME": str(top / "user"), "PWD": str(top / "work/api")}
    with pytest.raises(ExeatError, match="a sandbox could have made"):
        sandbox_spec(Config("p"), "lead", (), top / "state", environ)
    environ["PWD"] = str(top / "data")
    assert sandbox_spec(Config("p"), "lead", (), top / "state", environ).workspace


def test_a_mistake_in_the_folders_configuration_does_not_uncover_its_secrets(top):
    (top / "work/exeat.yaml").write_text(CONFIG + "typo: 1\n")
    with pytest.raises(ExeatError, match="may name secrets"):
        spec(top, config=Config.ad_hoc(["a.test"]))
