"""`exeat seal`, and clients of Fly.io's tokenizer. Their tokens are made here, by PyNaCl alone."""

import base64
import hashlib
import hmac
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from nacl.public import PrivateKey, SealedBox

from broker.approvals import list_cases
from tests.support.programs import program, wait_until
from tests.support.serve import Project
from tests.support.upstream import Upstream, reply
from tests.support.wire import Wire, head

pytestmark = pytest.mark.slow

KEY = PrivateKey.generate()
OPEN_KEY = bytes(KEY).hex()
RSA = rsa.generate_private_key(65537, 2048)
REAL, REFRESH, MINTED = "real-token-71c0aa93", "real-refresh-5be2d410", "real-minted-09ffe3c2"
INJECT = {"inject_processor": {"token": REAL}}
PAIR = {"token": {"access_token": REAL, "refresh_token": REFRESH}}


def b64(data):
    return base64.b64encode(data).decode()


PEM = b64(RSA.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()))


def seal(fields, key=KEY):
    auth = {} if any(name.endswith("_auth") for name in fields) else {"no_auth": {}}
    return b64(SealedBox(key.public_key).encrypt(json.dumps(fields | auth).encode()))


def unseal(text):
    return json.loads(SealedBox(KEY).decrypt(base64.b64decode(text)))


def bearer(password):
    return {"bearer_auth": {"digest": b64(hashlib.sha256(password.encode()).digest())}}


def exeat_seal(project, value, *options):
    command = project.command("seal", *options)
    run = {"env": project.env, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(command, input=value, **run)


@pytest.fixture(scope="module")
def server(ca):
    with Upstream(ca.server_context("api.test", "own.test", "rpc.test", "other.test")) as server:
        yield server


@pytest.fixture
def api(server):
    server.reset()
    return server


@pytest.fixture(scope="module")
def served(tmp_path_factory, ca, server):
    names = ("api.test", "own.test", "rpc.test", "other.test")
    api, own, rpc, _ = (f"{name}:{server.port}" for name in names)
    local = {"addresses": ["127.0.0.1/32"]}
    config = {
        "tokenizer": {"open_key": "env:OPEN_KEY"},
        "upstream": {"ca_file": ca.file, "hosts": dict.fromkeys(names, "127.0.0.1")},
    }
    project = Project(tmp_path_factory.mktemp("sealed"), config, {"OPEN_KEY": OPEN_KEY})
    source = exeat_seal(project, REAL + "\n", "--host", own, "--expires", "1d").stdout.strip()
    secrets = {
        "own": {"source": source, "env": "OWN", "hosts": own},
        "moved": {"source": source, "env": "MOVED", "hosts": f"other.test:{server.port}"},
    }
    agent = {
        "allow": [
            *({"host": host, **local} for host in (api, own, f"other.test:{server.port}")),
            {"host": "*:8"},
            {"host": rpc, "paths": ["/"], "mcp": {"tools": ["read*"]}, **local},
        ],
        "deny": [{"host": api, "paths": ["/forbidden/**"]}],
        "ask": [{"host": api, "paths": ["/asked"]}],
        "secrets": list(secrets),
    }
    project.write(config | {"secrets": secrets, "agents": {"lead": agent}})
    with project.serve("lead", "--credential") as served:
        yield served
        kept = b"".join(path.read_bytes() for path in project.folder.rglob("*") if path.is_file())
        for value in (REAL, REFRESH, MINTED, OPEN_KEY):
            assert value.encode() not in kept


@pytest.fixture
def send(served, api):
    def send(*tokens, host="api.test", path="/", body="", headers=(), scheme="http", **parameters):
        texts = [token if isinstance(token, str) else seal(token) for token in tokens]
        suffix = f"; {json.dumps(parameters)}" if parameters else ""
        host = host if ":" in host else f"{host}:{api.port}"
        lines = [
            f"POST {scheme}://{host}{path} HTTP/1.1",
            f"Host: {host}",
            f"Content-Length: {len(body)}",
            *headers,
            f"Proxy-Authorization: Bearer {served.password}",
            *(f"Proxy-Tokenizer: {text}{suffix}" for text in texts),
        ]
        with Wire(socket.create_connection(served.proxy, 30)) as wire:
            wire.send("\r\n".join(lines) + "\r\n\r\n" + body)
            answer = wire.read_body(wire.read_head())
        assert not any(value.encode() in wire.received for value in (REAL, REFRESH, MINTED))
        return answer

    return send


# The sealed: source.


def test_a_sealed_source_goes_to_its_sealed_hosts_alone(served, send, api):
    def use(variable, host):
        return send(host=host, scheme="https", headers=[f"Authorization: {served.env[variable]}"])

    assert use("OWN", "own.test").status == 200
    assert use("MOVED", "other.test")["Exeat-Denied"] == "placeholder_misuse"
    assert [request["Authorization"] for request in api.requests] == [REAL]


def test_seal_makes_a_key_and_needs_an_expiry(served, tmp_path):
    project, file = served.project, tmp_path / "open.key"
    printed = exeat_seal(project, "", "--new-key", file).stdout.strip()
    assert printed == bytes(PrivateKey(bytes.fromhex(file.read_text())).public_key).hex()
    assert file.stat().st_mode & 0o777 == 0o600
    assert "File exists" in exeat_seal(project, "", "--new-key", file).stderr
    assert "an expiry" in exeat_seal(project, REAL, "--host", "api.test").stderr


def test_the_open_key_is_out_of_a_sandboxs_reach(tmp_path):
    config = {"tokenizer": {"open_key": "env:OPEN_KEY"}, "agents": {"lead": {}}}
    project = Project(tmp_path, config, {"OPEN_KEY": OPEN_KEY})
    ran = project.exeat("run", "--env", "OPEN_KEY", "--", "env")
    assert ran.returncode == 2 and "open_key" in ran.stderr

    (file := project.work / "open.key").write_text(OPEN_KEY)
    project.write(config | {"tokenizer": {"open_key": f"file:{file}"}})
    ran = project.exeat("run", "--", "sh", "-c", f"echo began; cat {file}")
    assert OPEN_KEY not in ran.stdout
    assert "began" in ran.stdout or "open_key" in ran.stderr


# Processors.


def test_a_token_is_injected_scrubbed_and_recorded(served, send, api):
    value = "known-only-from-its-token"
    api.answer = lambda request, _: reply(request["Authorization"])
    answer = send({"inject_processor": {"token": value}}, path="/first")
    assert answer.body == b"Bearer " + b"*" * len(value)
    assert api.requests[0]["Authorization"] == f"Bearer {value}"
    assert b"proxy-" not in api.received.lower()
    row = served.project.row(path="/first")
    assert row.protocol == "https" and row.detail["sealed"][0].startswith("inject_processor:")


@pytest.mark.parametrize("guess", ["Bearer r", "Bearer x"])
def test_a_mask_does_not_tell_whether_a_guess_is_right(send, api, guess):
    guessing = {"inject_processor": {"token": guess, "dst": "X-Guess"}}
    api.answer = reply(f"Bearer {REAL}")  # which is also the value of a brokered secret
    assert send(guessing)["Exeat-Denied"] == "secret_echoed"
    api.answer = reply(f"Bearer {REFRESH}")
    real = {"inject_processor": {"token": REFRESH}}
    assert send(real, guessing)["Exeat-Denied"] == "secret_echoed"


def test_tokens_and_processors_apply_in_order(send, api):
    listed = {"token": REFRESH, "allowed_fmt": ["a %s", "b %s"], "allowed_dst": ["x-a", "x-b"]}
    send({"multi_processor": [{"oauth2_processor": PAIR}, {"inject_processor": listed}]})
    send({"inject_processor": listed}, INJECT, fmt="b %s", dst="X-B")
    first, second = api.requests
    assert (first["Authorization"], first["X-A"]) == (f"Bearer {REAL}", f"a {REFRESH}")
    assert second["X-B"] == f"b {REAL}"


def test_hmac_signs_the_body_or_a_message(send, api):
    token = {"inject_hmac_processor": {"key": b64(b"\xffkey"), "hash": "sha256"}}
    send(token, body="the body")
    send(token, body="the body", msg="other", fmt="%X")
    first, second = (request["Authorization"] for request in api.requests)
    assert first == "Bearer " + hmac.digest(b"\xffkey", b"the body", "sha256").hex()
    assert second == hmac.digest(b"\xffkey", b"other", "sha256").hex().upper()


@pytest.mark.parametrize(
    ("token", "parameters", "body"),
    [
        ({"inject_body_processor": {"token": REAL}}, {}, f"{REAL} HERE"),
        ({"oauth2_processor": PAIR}, {"placeholder": "HERE"}, "{{ACCESS_TOKEN}} " + REAL),
        ({"oauth2_body_processor": PAIR}, {"st": "refresh"}, f"{REFRESH} HERE"),
    ],
)
def test_a_token_goes_in_the_body(send, api, token, parameters, body):
    assert send(token, body="{{ACCESS_TOKEN}} HERE", **parameters).status == 200
    assert api.requests[0].body == body.encode()


def test_a_value_in_the_body_can_not_be_searched_by_the_client(send, api):
    first = {"inject_body_processor": {"token": REAL, "placeholder": "ONE"}}
    second = {"inject_body_processor": {"token": REFRESH, "placeholder": "TWO"}}
    both = {"multi_processor": [first, second]}
    assert send(first, second, body="ONE TWO").status == 400
    assert send(both, body="real-", placeholder="real-").status == 400
    assert send(both, body="ONE TWO").status == 200
    assert [request.body.decode() for request in api.requests] == [f"{REAL} {REFRESH}"]


@pytest.mark.parametrize(("no_swap", "scope"), [(True, "eu-west-1/sqs"), (False, "sqs/eu-west-1")])
def test_sigv4_signs_again(send, api, no_swap, scope):
    token = {"sigv4_processor": {"access_key": "AKIAREAL", "secret_key": REAL, "no_swap": no_swap}}
    signed = "AWS4-HMAC-SHA256 Credential=x/20260406/eu-west-1/sqs/aws4_request, Signature=x"
    headers = [f"Authorization: {signed}", "X-Amz-Date: 20260406T101112Z"]
    assert send(token, path="/q?b=2&a=1", body="hello", headers=headers).status == 200

    request, scope = api.requests[0], f"20260406/{scope}/aws4_request"
    names = ("content-length", "host", "x-amz-date")
    lines = "".join(f"{name}:{request[name]}\n" for name in names)
    digest = hashlib.sha256(request.body).hexdigest()
    canonical = f"POST\n/q\na=1&b=2\n{lines}\n{';'.join(names)}\n{digest}".encode()
    text = f"AWS4-HMAC-SHA256\n20260406T101112Z\n{scope}\n{hashlib.sha256(canonical).hexdigest()}"
    key = f"AWS4{REAL}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    assert request["Authorization"] == (
        f"AWS4-HMAC-SHA256 Credential=AKIAREAL/{scope}, "
        f"SignedHeaders={';'.join(names)}, Signature={key.hex()}"
    )


def test_a_jwt_is_traded_for_a_sealed_token(send, api):
    api.answer = reply(json.dumps({"access_token": MINTED, "expires_in": 3600}))
    fields = {"private_key": PEM, "email": "a@b.test", "scopes": "read", "token_url": "https://t"}
    terms = {"allowed_hosts": [f"api.test:{api.port}"], "no_auth": {}}
    answer = send({"jwt_processor": fields, **terms}, body="ignored").json()

    assertion = parse_qs(api.requests[0].body.decode())["assertion"][0]
    claims = jwt.decode(assertion, RSA.public_key(), ["RS256"], audience="https://t")
    assert (claims["iss"], claims["scope"]) == ("a@b.test", "read")
    assert (answer["expires_in"], answer["token_type"]) == (3540, "sealed")
    assert unseal(answer["sealed_token"]) == {"inject_processor": {"token": MINTED}, **terms}
    send(answer["sealed_token"])
    assert api.requests[1]["Authorization"] == f"Bearer {MINTED}"


def test_client_credentials_are_traded_and_a_failure_is_passed_on(send, api):
    token = {"client_credentials_processor": {"client_id": "id", "client_secret": REAL}}
    api.answer = reply(json.dumps({"access_token": MINTED, "expires_in": 30}))
    assert send(token).json()["expires_in"] == 30
    form = f"grant_type=client_credentials&client_id=id&client_secret={REAL}"
    assert api.requests[0].body == form.encode()
    api.answer = reply("no such client", 401)
    assert send(token).body == b"no such client"


def test_a_github_app_is_judged_by_the_path_that_it_takes(send, api):
    api.answer = reply(json.dumps({"token": MINTED}), 201)
    app = {"private_key": PEM, "app_id": "7", "installation_id": "42", "token_url": ""}
    minted = unseal(send({"github_app_processor": app}).json()["sealed_token"])
    assert minted["inject_processor"] == {"token": MINTED, "fmt": "token %s"}
    assert minted["allowed_hosts"] == ["api.github.com"]
    assert api.requests[0].target == "/app/installations/42/access_tokens"
    claims = jwt.decode(api.requests[0]["Authorization"][7:], RSA.public_key(), ["RS256"])
    assert (claims["iss"], claims["exp"] - claims["iat"]) == ("7", 600)

    elsewhere = app | {"token_url": "https://api.test/forbidden/x"}
    assert send({"github_app_processor": elsewhere})["Exeat-Denied"] == "denied_by_rule"


# Who may use a token, and where.


def test_bearer_auth_comes_beside_the_listeners_password_or_is_it(served, send):
    token = INJECT | bearer("a b")
    for shown in ("Bearer a b", f"Basic {b64(b'x:a b')}", f"Basic {b64(b'x:a+b')}"):
        assert send(token, headers=[f"Proxy-Authorization: {shown}"]).status == 200
    assert send(INJECT | bearer(served.password)).status == 200


def test_a_connects_headers_apply_to_each_request_inside(served, api):
    host = f"api.test:{api.port}"
    password = {"Proxy-Authorization": f"Bearer {served.password}"}
    token = {"Proxy-Tokenizer": seal(INJECT | bearer(served.password))}
    with Wire(socket.create_connection(served.proxy, 30)) as wire:
        wire.send(head(f"CONNECT {host} HTTP/1.1", password | token))
        assert wire.read_head().status == 200
        for _ in range(2):
            wire.send(head("GET / HTTP/1.1", {"Host": host}))
            assert wire.read_body(wire.read_head()).status == 200
    assert [request["Authorization"] for request in api.requests] == [f"Bearer {REAL}"] * 2


def test_curl_works_as_the_tokenizers_manual_has_it(served, api):
    token = seal(INJECT | {"allowed_host_pattern": r"^api\."})
    command = [program("curl"), "-s", "-x", served.env["HTTPS_PROXY"], "-H"]
    command += [f"Proxy-Tokenizer: {token}", f"http://api.test:{api.port}"]
    assert subprocess.check_output(command, env={}, timeout=30) == b"ok"
    assert api.requests[0]["Authorization"] == f"Bearer {REAL}"


@pytest.mark.parametrize(
    ("token", "options", "status", "words"),
    [
        (INJECT | bearer("unsaid"), {}, 407, "bearer_auth"),
        (INJECT | {"macaroon_auth": {}}, {}, 407, "uses macaroon_auth"),
        (INJECT | {"flyio_macaroon_auth": {}}, {}, 407, "uses flyio_macaroon_auth"),
        (INJECT | {"fly_src_auth": {}}, {}, 407, "uses fly_src_auth"),
        (INJECT | {"allowed_hosts": []}, {}, 400, "not for api.test"),
        (INJECT | {"allowed_hosts": ["api.test"]}, {}, 400, "not for api.test"),
        (INJECT | {"allowed_host_pattern": "^(.*)*(.*)*(.*)*x$"}, {}, 400, "not for api.test"),
        (INJECT, {"dst": 1}, 400, "object of strings"),
        (INJECT, {"dst": "Host"}, 400, "bad dst"),
        (INJECT, {"dst": "Mcp-Name"}, 400, "bad dst"),
        (INJECT, {"dst": "X_HTTP_Method_Override"}, 400, "bad dst"),
        ({"inject_processor": {"token": REAL, "dst": "X-A"}}, {"dst": "X-B"}, 400, "bad dst"),
        ({"multi_processor": [INJECT] * 9}, {}, 400, "8 sealed tokens"),
        ("!!!", {}, 502, "base64"),
        (seal(INJECT, PrivateKey.generate()), {}, 502, "another key"),
        (INJECT | {"allowed_paths": ["/"]}, {}, 502, "unknown field"),
        (INJECT | {"no_auth": None}, {}, 502, "bearer_auth or no_auth"),
        (INJECT | {"allowed_host_pattern": "(.{1000}){1000}"}, {}, 502, "too large"),
        (INJECT, {"fmt": "%x"}, 502, "bad fmt"),
        (INJECT, {"fmt": "%s\r\nX: y"}, 502, "control character"),
        ({"inject_processor": {"token": "short"}}, {}, 502, "too short to scrub"),
        (INJECT, {"host": "unlisted.test"}, 403, "unlisted.test"),
        (INJECT, {"path": "/forbidden/x"}, 403, "deny[0]"),
        (INJECT, {"host": "other.test:8"}, 400, "* never carries a secret"),
        (INJECT, {"host": "own.test"}, 403, "has a brokered secret"),
    ],
)
def test_a_refusal_has_its_status_and_nothing_leaves(send, api, token, options, status, words):
    answer = send(token, **options)
    assert answer.status == status and words in answer.json()["reason"]
    assert not api.requests


def test_port_80_is_judged_as_443(served, send):
    assert send(INJECT, host="api.test:80", path="/web").status == 403
    row = served.project.row(path="/web")
    assert (row.protocol, row.port) == ("https", 443)


def test_a_token_can_not_change_a_body_that_was_judged(send, api):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read_it"}}
    request = {"host": "rpc.test", "headers": ["Content-Type: application/json"]}
    forged = {"inject_body_processor": {"token": "delete_it", "placeholder": "read_it"}}
    assert b"judged body" in send(forged, body=json.dumps(call), **request).body
    assert not api.requests
    assert send(INJECT, body=json.dumps(call), **request).body == b"ok"


def test_a_token_can_not_change_a_body_that_a_person_approved(served, send, api):
    forged = {"inject_body_processor": {"token": "everything", "placeholder": "nothing"}}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(send, forged, path="/asked", body="delete nothing")
        [case] = wait_until(lambda: list_cases(served.project.home), "a held request", seconds=30)
        assert served.project.exeat("approvals approve", case.id).returncode == 0
        answer = answer.result()
    assert [request.body for request in api.requests] == []
    assert b"judged body" in answer.body


def test_a_sealed_source_is_no_token(served, send):
    text = served.project.config["secrets"]["own"]["source"].partition(".")[2]
    assert send(b64(base64.urlsafe_b64decode(text + "=="))).status == 502
