"""What a user installs works away from the checkout, with its declared dependencies alone."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, program
from tests.support.stage import TOKEN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def succeed(*command, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree as it would be committed, so less what git ignores."""
    source = tmp_path_factory.mktemp("source")
    hidden = shutil.ignore_patterns(
        ".git", ".tools", ".venv", ".hypothesis", ".*_cache", "__pycache__"
    )
    shutil.copytree(ROOT, source, ignore=hidden, dirs_exist_ok=True)
    git = (program("git"), "-C", source, "-c", "user.name=Test", "-c", "user.email=a@git.test")
    plain = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    for words in (["init"], ["add", "--all"], ["commit", "--message", "Copy"]):
        succeed(*git, *words, env=plain)
    return source


def wheel(source, folder):
    succeed(program("uv"), "build", "--python", sys.executable, "--out-dir", folder, source)
    [built] = folder.glob("*.whl")  # which uv builds from the sdist, so that is tried too
    return built


def git_url(source, _folder):
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installation_runs_the_demo_and_a_sandbox(package, source, stage, tmp_path):
    uv, programs = program("uv"), tmp_path / "venv/bin"
    succeed(uv, "venv", "--python", sys.executable, programs.parent, cwd=tmp_path)
    requirement = package(source, tmp_path / "dist")
    succeed(uv, "pip", "install", "--python", programs / "python", requirement, cwd=tmp_path)

    api = stage.site("api.test")
    stage.configure()
    variables = stage.project.env | {"PATH": str(programs)}  # so no opa, and no vault
    del variables["PYTHONPATH"]

    def exeat(*words):
        return succeed(programs / "exeat", *words, cwd=stage.work, env=variables)

    demo = exeat("demo")
    assert "in a real sandbox" in demo and "checks held" in demo

    fetch = (
        "import os, sys, urllib.request as web;"
        "headers = {'Authorization': 'Bearer ' + os.environ['TOKEN']};"
        "print(web.urlopen(web.Request(sys.argv[1], None, headers)).read().decode())"
    )
    for engine in ("auto", "mitmproxy"):
        options = ("-c", stage.project.file, "--agent", "client", "--engine", engine)
        assert exeat("run", *options, "--", "python", "-c", fetch, api.url) == "ok\n"
    assert [request["Authorization"] for request in api.requests] == [f"Bearer {TOKEN}"] * 2

    exeat("init")
    assert "agents:" in (stage.work / "exeat.yaml").read_text()
