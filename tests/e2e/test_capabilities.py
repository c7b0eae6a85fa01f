"""Real pip, uv, npm and apt in `exeat run`, with local registries and no address on their lines."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import program
from tests.support.registries import npm_registry, python_index
from tests.support.serve import EXEAT
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow

GREETING = "print('hello from the mirror')"
# The machine's settings in /etc may name other indexes.
ONLY_VARIABLES = (f"--env=PIP_CONFIG_FILE={os.devnull}", "--env=UV_NO_CONFIG=1")


def run(stage, *options, script):
    project = stage.project
    command = [*EXEAT, "run", *options, *ONLY_VARIABLES, "--", "sh", "-ec", script]
    environ = project.env | {"PIP_CONFIG_FILE": str(stage.folder / "user/pip.conf")}
    done = subprocess.run(
        command,
        cwd=project.work,
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(installer):
    program(installer.split()[0])
    return f"{installer} install --target site greeting >&2; cd site; {sys.executable} -m greeting"


@pytest.fixture
def mirror(stage):
    mirror = stage.enter_context(Upstream())
    mirror.url = f"http://127.0.0.1:{mirror.port}"
    return mirror


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_pypi_needs_no_file(stage, mirror, installer):
    mirror.answer = python_index("greeting", GREETING)
    url = mirror.url.replace("//", "//me:hunter2@")
    settings = f"[global]\nindex-url = {url}/simple\nextra-index-url ="
    (stage.folder / "user/pip.conf").write_text(settings)
    output = run(stage, "--allow", "pypi", script=f"{install(installer)}; env")
    assert output.startswith("hello from the mirror\n")
    assert "hunter2" not in output
    assert {request["Authorization"] for request in mirror.requests} == {None}


def test_npm_needs_no_file_and_audits_but_cannot_publish(stage, mirror):
    program("npm")
    packages = npm_registry(mirror.url, "@acme/greeting", "console.log('hello from npm')")
    mirror.answer = lambda r, wire: reply("{}") if r.method == "POST" else packages(r, wire)
    (stage.folder / "user/.npmrc").write_text(f"registry={mirror.url}")
    stage.write("package.json", '{"name": "mine", "version": "1.0.0"}')
    stage.write(
        ".npmrc", f"registry=http://planted.test\n//127.0.0.1:{mirror.port}/:_authToken=own"
    )
    script = """
        npm install --audit @acme/greeting >&2; node -e 'require("@acme/greeting")'
        npm publish 2>&1 || true
    """
    output = run(stage, "--allow", "npm", script=script)
    assert output.startswith("hello from npm\n") and "E403" in output
    writes = {(each.method, each.target) for each in mirror.requests if each.method != "GET"}
    assert writes == {("POST", "/-/npm/v1/security/advisories/bulk")}


def test_apt_fetches_from_its_sources(stage, mirror):
    program("apt-get")
    listing = reply("Package: greeting\nVersion: 1\nArchitecture: all\nDescription: Hello\n")
    mirror.answer = lambda r, _: listing if r.target.endswith("/Packages") else reply(status=404)
    folder = stage.folder / "apt"
    folder.mkdir()
    (folder / "sources.list").write_text(f"deb [trusted=yes] {mirror.url}/debian ./\n")
    (folder / "apt.conf").write_text(f"""
        Dir::Etc "{folder}"; Dir::State::lists "{stage.work}"; Dir::State::status "/dev/null";
        Dir::Cache "{stage.work}"; APT::Sandbox::User "root";
    """)
    stage.project.env["APT_CONFIG"] = str(folder / "apt.conf")
    options = ("--allow=apt", f"--mount={folder}", "--env=APT_CONFIG")
    assert run(stage, *options, script="apt-get update >&2; apt-cache pkgnames") == "greeting\n"


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_a_configured_index_has_its_files_on_another_host(stage, installer):
    index, files = (
        stage.enter_context(Upstream(stage.ca.server_context(host)))
        for host in ("index.test", "files.test")
    )
    files.answer = pages = python_index("greeting", GREETING)
    elsewhere = f"https://files.test:{files.port}/files"

    def with_full_links(request, wire):
        page = pages(request, wire).partition(b"\r\n\r\n")[2]
        page = page.replace(b'"/files', f'"{elsewhere}'.encode())
        return reply(page, headers={"Content-Type": "text/html"})

    index.answer = with_full_links
    url = f"https://index.test:{index.port}/simple"
    hosts = dict.fromkeys(("index.test", "files.test"), "127.0.0.1")
    stage.project.write(
        {
            "registries": {"pypi": {"url": url, "downloads": elsewhere, "addresses": "127.0.0.1"}},
            "agents": {"builder": {"capabilities": ["pypi"]}},
            "upstream": {"ca_file": stage.ca.file, "hosts": hosts},
        }
    )
    output = run(stage, "-c", str(stage.project.file), script=install(installer))
    assert output == "hello from the mirror\n"
    assert files.requests[-1].target.endswith(".whl")
    assert stage.project.rows(decision="deny") == []
