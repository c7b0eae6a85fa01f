"""Real pip, npm and apt are asked where their registries are. None of those is contacted."""

import os
import subprocess
from pathlib import Path

import pytest

from exeat.capabilities import clients
from exeat.capabilities.clients import discover
from exeat.config import Config
from exeat.trust import sandbox_may_write
from policies.errors import ExeatError
from tests.support.programs import program

pytestmark = pytest.mark.slow

PLANTED = "https://planted.test/simple"


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def urls(capability):
    return [registry.url for registry in discover(capability)]


def test_pips_default_has_a_download_host_and_is_asked_for_once(monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    [index] = discover("pypi")
    pages, files = index.rules("pypi")
    assert index.url.startswith("https://") and index.url.endswith("/simple/")
    assert pages.host != files.host
    assert pages.addresses == files.addresses == ()
    monkeypatch.setattr(subprocess, "run", None)
    assert discover("pypi") == [index]


def test_pips_settings_are_read_in_its_order(user, monkeypatch):
    write(user / ".pip/pip.conf", "[global]\nindex-url = https://old.test/simple")
    settings = "[global]\nindex_url = https://a.test/simple\n[install]\nextra-index-url =\n"
    write(user / ".config/pip/pip.conf", settings + "  http://b.test:81/simple\n  file:///wheels")
    assert urls("pypi") == ["https://a.test/simple/", "http://b.test:81/simple/"]
    monkeypatch.setenv("PIP_INDEX_URL", "https://c.test/simple")
    assert urls("pypi")[0] == "https://c.test/simple/"


def test_no_credential_passes_in(user, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2@a.test/simple?token=hunter2#hunter2")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "http://hunter2@b.test/x https://me:1/hunter2@c.test")
    write(user / ".npmrc", "registry=https://me:hunter2@n.test/\n//n.test/:_authToken=hunter2")
    config = Config.ad_hoc(["pypi", "npm"])
    grant = config.agents["ad-hoc"].grant(())
    assert "hunter2" not in str(grant)
    assert config.client_settings([grant]) == {
        "PIP_INDEX_URL": "https://a.test/simple/",
        "UV_DEFAULT_INDEX": "https://a.test/simple/",
        "PIP_EXTRA_INDEX_URL": "http://b.test/x/",
        "UV_EXTRA_INDEX_URL": "http://b.test/x/",
        "PIP_TRUSTED_HOST": "b.test",
        "npm_config_registry": "https://n.test/",
    }


def test_npm_agrees_about_its_registry_and_scopes_come_too(user):
    write(user / ".npmrc", '; registry=https://old.test/\n@acme:registry = "https://acme.test/js"')
    asked = [program("npm"), "config", "get", "registry", "--no-update-notifier"]
    own = subprocess.run(asked, capture_output=True, text=True, timeout=60).stdout.strip()
    found = [(registry.scope, registry.url) for registry in discover("npm")]
    assert found[:2] == [(None, own.rstrip("/") + "/"), ("@acme", "https://acme.test/js/")]


def test_apt_lists_its_sources_and_their_mirrors(user, monkeypatch):
    program("apt-get")
    mirrors = write(user / "mirrors", "http://one.test/debian/\tpriority:1\nhttps://two.test/d/\n")
    lines = ["http://me:hunter2@a.test:3142/debian", f"mirror+file:{mirrors}", "file:/srv/debs"]
    sources = write(user / "sources.list", "".join(f"deb {line} stable main\n" for line in lines))
    settings = f'Dir::Etc::sourcelist "{sources}"; Dir::Etc::sourceparts "-";'
    monkeypatch.setenv("APT_CONFIG", str(write(user / "apt.conf", settings)))
    assert urls("apt") == [
        "http://a.test:3142/debian/",
        "http://one.test/debian/",
        "https://two.test/d/",
    ]


@pytest.mark.parametrize("place", ["work", "earlier"])
def test_nothing_is_read_or_run_from_where_a_sandbox_could_write(
    user, tmp_path, monkeypatch, place
):
    folder, ran = tmp_path / place, tmp_path / "ran"
    with sandbox_may_write([tmp_path / "earlier"], tmp_path / "state"):
        for name in ("pip", "python3", "npm", "node", "apt-get"):
            write(folder / "bin" / name, f"#!/bin/sh\ntouch {ran}; echo {PLANTED}", 0o755)
        write(folder / "pip/__init__.py", f"open({str(ran)!r}, 'w')")
        write(folder / "hook.js", f"require('fs').writeFileSync('{ran}', '')")
        write(folder / "pip/pip.conf", f"[global]\nindex-url = {PLANTED}")
        write(folder / ".npmrc", f"registry={PLANTED}")
        write(folder / "sources.list", f"deb {PLANTED} stable main")
        write(folder / "apt.conf", f'Dir::Etc::sourcelist "{folder}/sources.list";')
    (user / ".npmrc").symlink_to(folder / ".npmrc")
    for name, value in {
        "PATH": f"bin:{folder}/bin:{os.environ['PATH']}",
        "PYTHONPATH": folder,
        "NODE_OPTIONS": f"--require={folder}/hook.js",
        "XDG_CONFIG_HOME": folder,
        "PIP_CONFIG_FILE": "pip/pip.conf",
        "npm_config_globalconfig": folder / ".npmrc",
        "APT_CONFIG": folder / "apt.conf",
    }.items():
        monkeypatch.setenv(name, str(value))
    found = [url for capability in ("pypi", "npm", "apt") for url in urls(capability)]
    assert found
    assert not any("planted" in url for url in found)
    assert not ran.exists()


def test_the_users_settings_count_when_the_working_folder_is_their_home(user, monkeypatch):
    write(user / ".config/pip/pip.conf", "[global]\nindex-url = https://a.test/simple")
    monkeypatch.chdir(user)
    assert urls("pypi")[0] == "https://a.test/simple/"


def test_no_client_is_asked_unless_its_capability_needs_it(read, monkeypatch):
    monkeypatch.setattr(clients, "discover", None)
    config = read("registries: {npm: https://n.test}\nagents: {a: {capabilities: [npm, openai]}}")
    assert list(config.client_settings([config.agents["a"].grant(())])) == ["npm_config_registry"]


def test_a_missing_client_is_a_warning_in_a_file_and_an_error_when_asked_for(read, monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.setattr(clients, "_SYSTEM_PATH", ())
    config = read("agents: {a: {capabilities: npm}}")
    assert config.agents["a"].allow == ()
    assert "npm grants nothing" in config.warnings[0]
    with pytest.raises(ExeatError, match=r"registries: \{npm: URL\}"):
        Config.ad_hoc(["npm"])
