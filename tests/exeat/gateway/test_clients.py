"""Real programs, told only what `exeat credential new` wrote, through the proxy's own TLS."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.gateway import Gateway
from tests.support.git import GitServer
from tests.support.programs import PATH, program
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow

PYTHON = "import os, sys; url, bearer = sys.argv[1], 'Bearer ' + os.environ['TOKEN']\n"
SCRIPTS = {
    "requests": "import requests; print(requests.get(url, headers={'Authorization': bearer}).text)",
    "httpx": "import httpx; print(httpx.get(url, headers={'Authorization': bearer}).text)",
}
URLLIB = """import urllib.request as u
print(u.urlopen(u.Request(url, headers={'Authorization': bearer}), timeout=30).read().decode())"""
NODE = """
const [tls, http, https] = ['tls', 'http', 'https'].map(require);
const [proxy, url] = [process.env.HTTPS_PROXY, process.argv[1]].map(each => new URL(each));
const login = Buffer.from(`${proxy.username}:${proxy.password}`).toString('base64');
https.request({
  host: proxy.hostname, port: proxy.port, method: 'CONNECT', path: url.host, agent: false,
  headers: {'Proxy-Authorization': `Basic ${login}`},
}).on('connect', (_, socket) => http.get({
  createConnection: () => tls.connect({socket, servername: url.hostname}),
  headers: {Host: url.host, Authorization: `Bearer ${process.env.TOKEN}`},
}, reply => reply.pipe(process.stdout))).end();
"""


@pytest.fixture(scope="module")
def servers(shared):
    tls = shared.ca.server_context("api.test", alpn=("h2",))
    with (
        GitServer(shared.folder / "git", shared.ca.server_context("api.test"), shared.real) as git,
        Upstream(tls) as http2,
    ):
        hosts = [shared.host, *(f"api.test:{each.port}" for each in (git, http2))]
        config = shared.config
        config["secrets"]["api"]["hosts"] = hosts
        rules = [shared.rule | {"host": host} for host in hosts]
        config["agents"]["writer"]["allow"] = [*rules[:2], rules[2] | {"http2": True}]
        shared.project.write(config)
        yield git, http2


@pytest.fixture(scope="module")
def gateway(shared, servers):
    with Gateway(shared.project) as served:
        yield served


def furnished(scene, url, name, *options):
    """The files are moved, as they are on their way into a hosted sandbox."""
    file, inside = scene.folder / f"{name}.env", scene.folder / f"{name}-inside"
    words = ("--agent", "writer", "--url", url, "--env-file", file, "--seen-at", inside, *options)
    done = scene.project.exeat("credential new", *words)
    assert done.returncode == 0, done.stderr
    shutil.move(f"{file}.d", inside)
    env = dict(line.split("=", 1) for line in file.read_text().splitlines())
    return {"PATH": PATH, "HOME": str(scene.project.work), **env}


@pytest.fixture(scope="module")
def env(shared, gateway):
    return furnished(shared, gateway.url, "secured")


def run(env, *command):
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def curl(env, url, *options):
    bearer = f"Authorization: Bearer {env['TOKEN']}"
    return run(env, program("curl"), "-sS", "-H", bearer, *options, url)


def swapped(scene):
    return [each["Authorization"] for each in scene.site.requests] == [f"Bearer {scene.real}"]


def test_curl(scene, env):
    assert env["HTTPS_PROXY"].startswith("https://")
    assert curl(env, f"https://{scene.host}/") == "ok"
    assert swapped(scene)


def test_curl_with_http2(servers, env):
    url = f"https://api.test:{servers[1].port}/"
    assert curl(env, url, "--http2", "-w", " %{http_version}") == "ok 2"


@pytest.mark.parametrize("library", SCRIPTS)
def test_python(scene, env, library):
    assert (
        run(env, sys.executable, "-c", PYTHON + SCRIPTS[library], f"https://{scene.host}/") == "ok"
    )
    assert swapped(scene)


def test_node(scene, env):
    assert run(env, program("node"), "-e", NODE, f"https://{scene.host}/") == "ok"
    assert swapped(scene)


def test_git_clones_and_pushes(servers, env, tmp_path):
    server, git = servers[0], program("git")
    server.create("acme/app", {"README": "hello"})
    run(env, git, "clone", f"https://api.test:{server.port}/acme/app.git", tmp_path / "app")
    run(env, git, "-C", tmp_path / "app", "push", "origin", "HEAD:refs/heads/agent")
    assert "refs/heads/agent" in server.refs("acme/app")


def test_urllib_needs_the_plain_way_in(scene, gateway):
    env = furnished(scene, gateway.url.replace("https", "http"), "plain")
    assert run(env, sys.executable, "-c", PYTHON + URLLIB, f"https://{scene.host}/") == "ok"


def test_urllib_speaks_no_tls_to_a_proxy(scene, env):
    with Upstream() as listener:
        listener.answer = reply(status=403)
        env = env | {"https_proxy": f"https://exeat:password@127.0.0.1:{listener.port}"}
        command = [sys.executable, "-c", PYTHON + URLLIB, f"https://{scene.host}/"]
        subprocess.run(command, env=env, capture_output=True, timeout=60)
        assert listener.requests[0]["Proxy-Authorization"]


def test_the_desk_describes_the_agent_and_makes_no_sub_agent(env):
    assert json.loads(curl(env, "http://exeat.internal/"))["agent"] == "writer"
    order = json.dumps({"name": "helper", "allow": "inherit"})
    refusal = json.loads(curl(env, "http://exeat.internal/delegates", "-d", order))
    assert refusal["code"] == "delegation_refused"
    assert "exeat credential new" in refusal["hint"]


def test_the_operators_own_certificate_is_served_and_followed(own):
    first, second = own.ca.issue("127.0.0.1"), own.ca.issue("127.0.0.1", "localhost")
    own.project.write(
        own.config | {"gateway": {"tls": {"cert_file": first[0], "key_file": first[1]}}}
    )
    with Gateway(own.project) as gateway:
        env = furnished(own, gateway.url, "own", "--trust", own.ca.file)
        assert curl(env, f"https://{own.host}/") == "ok"

        def names():
            context = own.ca.client_context()
            with context.wrap_socket(gateway.connect(), server_hostname="127.0.0.1") as sock:
                return len(sock.getpeercert()["subjectAltName"])

        second[0].replace(first[0])
        gateway.wait_for(lambda: names() == 1 and "last good certificate" in gateway.log, "a note")
        second[1].replace(first[1])
        gateway.wait_for(lambda: names() == 2, "the new certificate")
