"""HTTP clients, each in `exeat run` with nothing but its address and token."""

import json
import os
import random
import subprocess

import pytest

from tests.support.programs import program
from tests.support.stage import TOKEN
from tests.support.upstream import chunked_reply, reply

pytestmark = pytest.mark.slow

BODY = random.Random(0).randbytes(100_000).hex()


@pytest.fixture
def api(stage):
    """Sends back the body that it was sent. The working folder has one, in the file `body`."""
    stage.write("body", BODY)
    api = stage.site("api.test")
    api.answer = echo
    return api


def echo(request, _wire):
    return chunked_reply([request.body[:1000], request.body[1000:]])


def assert_posted_with_the_real_token(api, output):
    assert output == BODY
    [request] = api.requests
    assert (request.method, request["Authorization"]) == ("POST", f"Bearer {TOKEN}")


@pytest.mark.parametrize(
    "command",
    [
        'curl --header "Authorization: Bearer $TOKEN" --data-binary @body',
        'wget --header "Authorization: Bearer $TOKEN" --post-file body --output-document -',
    ],
    ids=["curl", "wget"],
)
def test_a_command(stage, api, command):
    output = stage.shell(f"{command} {api.url}/", needs=command.split()[0])
    assert_posted_with_the_real_token(api, output)


PYTHON = {
    "requests": """
        import requests
        print(requests.post(url, headers=headers, data=body).text, end="")
    """,
    "httpx": """
        import httpx
        print(httpx.post(url, headers=headers, content=body).text, end="")
    """,
    # It ignores the proxy variables unless it is told to trust them.
    "aiohttp": """
        import asyncio, aiohttp
        async def main():
            async with aiohttp.request("POST", url, headers=headers, data=body) as reply:
                print(await reply.text(), end="")
        asyncio.run(main())
    """,
    # The default from Python 3.13 on.
    "urllib-with-strict-x509": """
        import ssl, urllib.request
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        request = urllib.request.Request(url, body, headers)
        print(urllib.request.urlopen(request, context=context).read().decode(), end="")
    """,
    # It knows nothing of proxies: it looks the name up and opens a socket.
    "http.client": """
        import http.client
        connection = http.client.HTTPSConnection(url.split("/")[2])
        connection.request("POST", "/", body, headers)
        print(connection.getresponse().read().decode(), end="")
    """,
}


@pytest.mark.parametrize("library", PYTHON)
def test_python(stage, api, library):
    prelude = """
        import os, sys
        url, body = sys.argv[1], open("body", "rb").read()
        headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
    """
    assert_posted_with_the_real_token(api, stage.python(prelude + PYTHON[library], f"{api.url}/"))


def test_nodes_fetch(stage, api):
    source = """
        const headers = {Authorization: `Bearer ${process.env.TOKEN}`};
        fetch(process.argv[1], {method: "POST", headers, body: fs.readFileSync("body")})
            .then(reply => reply.text())
            .then(text => process.stdout.write(text));
    """
    assert_posted_with_the_real_token(api, stage.run("node", "-e", source, api.url))


def test_a_go_program(stage, api):
    stage.write(
        "post.go",
        """
        package main

        import ("io"; "log"; "net/http"; "os")

        func main() {
            request, _ := http.NewRequest("POST", os.Args[1], os.Stdin)
            request.Header.Set("Authorization", "Bearer "+os.Getenv("TOKEN"))
            reply, err := http.DefaultClient.Do(request)
            if err != nil {
                log.Fatal(err)
            }
            io.Copy(os.Stdout, reply.Body)
        }
        """,
    )
    # Built outside, where the compiled standard library is cached between runs.
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}
    build = [program("go"), "build", "post.go"]
    subprocess.run(build, cwd=stage.work, env=os.environ | offline, check=True, timeout=170)
    assert_posted_with_the_real_token(api, stage.shell(f"./post {api.url} <body", needs="go"))


def test_a_java_program_over_tls_and_with_its_h2c_upgrade(stage, api):
    plain = stage.site("plain.test", tls=False)
    plain.answer = echo
    stage.write(
        "Post.java",
        """
        import java.net.URI;
        import java.net.http.*;
        import java.nio.file.Path;

        class Post {
            public static void main(String[] urls) throws Exception {
                var direct = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
                post(HttpClient.newHttpClient(), urls[0], Path.of("secure"));
                post(HttpClient.newHttpClient(), urls[1], Path.of("proxied"));
                post(direct, urls[1], Path.of("direct"));
            }

            static void post(HttpClient client, String url, Path output) throws Exception {
                var request = HttpRequest.newBuilder(URI.create(url))
                    .POST(HttpRequest.BodyPublishers.ofFile(Path.of("body")));
                if (url.startsWith("https:"))
                    request.header("Authorization", "Bearer " + System.getenv("TOKEN"));
                client.send(request.build(), HttpResponse.BodyHandlers.ofFile(output));
            }
        }
        """,
    )
    program("javac")
    stage.run("java", "Post.java", api.url, plain.url)
    assert_posted_with_the_real_token(api, (stage.work / "secure").read_text())
    # On a direct connection Java asks for `Upgrade: h2c`, and sends the body all the same.
    assert [(stage.work / name).read_text() for name in ("proxied", "direct")] == [BODY, BODY]
    assert [request["Upgrade"] for request in plain.requests] == [None, None]


def test_gh(stage, api):
    stage.secret["env"] = "GH_ENTERPRISE_TOKEN"
    api.answer = reply('{"login": "agent"}', headers={"Content-Type": "application/json"})
    quiet = ["GH_TELEMETRY=0", "GH_NO_UPDATE_NOTIFIER=1"]  # both would call on GitHub itself
    output = stage.run("gh", "api", f"{api.url}/api/v3/user", env=quiet)
    assert json.loads(output) == {"login": "agent"}
    assert [request["Authorization"] for request in api.requests] == [f"token {TOKEN}"]


def test_a_server_on_the_sandboxes_own_localhost_is_not_proxied(stage, api):
    source = """
        import http.server, subprocess, sys, threading, urllib.request
        address = ("127.0.0.1", int(sys.argv[1]))
        server = http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for host in ("localhost", "127.0.0.1"):
            url = f"http://{host}:{server.server_port}/own"
            print(urllib.request.urlopen(url).read().decode(), end="", flush=True)
            subprocess.run(["curl", url], check=True)
    """
    program("curl")
    stage.write("own", "mine\n")
    assert stage.python(source, api.port) == "mine\n" * 4  # the same port is in use outside
    assert (stage.project.rows(), api.connections) == ([], [])
