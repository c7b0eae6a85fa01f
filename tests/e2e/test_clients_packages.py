"""git and the package managers, each in `exeat run` with nothing but its address and token."""

import os
import random
import sys

import pytest

from tests.support.git import GitServer, password_of
from tests.support.registries import npm_registry, python_index
from tests.support.stage import TOKEN

pytestmark = pytest.mark.slow


@pytest.fixture
def forge(stage):
    with GitServer(stage.folder / "forge", stage.ca.server_context("git.test"), TOKEN) as forge:
        forge.create("acme/app", {"README.md": "hello\n"})
        rule = {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}
        forge.url = stage.allow("git.test", forge.port, git=rule)
        stage.secret["git"] = True
        (stage.folder / "user/.gitconfig").write_text("[user]\nname = Agent\nemail = a@git.test\n")
        yield forge


@pytest.mark.parametrize(("size", "framing"), [(1000, None), (3_000_000, "chunked")])
def test_git_clones_and_pushes(stage, forge, size, framing):
    (stage.work / "data").write_bytes(random.Random(size).randbytes(size))
    script = f"""
        git clone {forge.url}/acme/app.git
        cp data app; git -C app add data; git -C app commit -qm Data
        git -C app push origin HEAD:agent/x
        git clone --branch agent/x {forge.url}/acme/app.git again
        cmp data again/data
        git -C app rev-parse HEAD
    """
    commit = stage.shell(script, needs="git").strip()
    assert forge.refs("acme/app")["refs/heads/agent/x"] == commit
    push = max(forge.requests, key=lambda request: len(request.body))
    assert (push["Transfer-Encoding"], len(push.body) > size) == (framing, True)
    assert password_of(push) == TOKEN


@pytest.mark.parametrize(
    ("installer", "own_settings_off"),
    [("pip", f"PIP_CONFIG_FILE={os.devnull}"), ("uv pip", "UV_NO_CONFIG=1")],
    ids=["pip", "uv"],
)
def test_a_python_package_installs_from_a_private_index(stage, installer, own_settings_off):
    index = stage.site("index.test")
    index.answer = python_index("greeting", "print('hello from the index')")
    script = f"""
        url=https://user:$TOKEN@index.test:{index.port}/simple
        {installer} install --index-url "$url" --target site greeting >&2
        PYTHONPATH=site {sys.executable} -m greeting
    """
    # The machine's settings in /etc may name other indexes.
    output = stage.shell(script, needs=installer.split()[0], env=[own_settings_off])
    assert output == "hello from the index\n"
    assert {password_of(request) for request in index.requests} == {TOKEN}


def test_npm_installs_a_scoped_package(stage):
    registry = stage.site("npm.test")
    registry.answer = npm_registry(registry.url, "@acme/greeting", "console.log('hello from npm')")
    stage.write("package.json", "{}")
    stage.write(
        ".npmrc",
        f"""
        registry={registry.url}/
        //npm.test:{registry.port}/:_authToken=${{TOKEN}}
        """,
    )
    script = """npm install @acme/greeting >&2; node -e 'require("@acme/greeting")'"""
    assert stage.shell(script, needs="npm") == "hello from npm\n"
    seen = {request.target: request["Authorization"] for request in registry.requests}
    assert seen["/@acme%2fgreeting"] == f"Bearer {TOKEN}"
    assert seen["/@acme/greeting/-/package-1.0.0.tgz"] == f"Bearer {TOKEN}"
