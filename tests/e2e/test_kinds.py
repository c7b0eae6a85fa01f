"""Each kind that acts on a request, against an upstream that checks the credential by itself."""

import hashlib
import hmac
import json
import re
import ssl
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs, quote, unquote

import httpx
import pytest

from tests.support.programs import ROOT
from tests.support.serve import Project
from tests.support.upstream import Upstream, reply

pytestmark = pytest.mark.slow

AWS = {
    "AccessKeyId": "ASIAR3ALR3ALR3ALR3AL",
    "SecretAccessKey": "r3al/Secr3t+Key0123456789abcdefghijKLMNO",
    "SessionToken": "r3alSess1onT0ken0123456789abcdefghij==",
}
KEY = "r3al-hmac-key-0123456789"
AWKWARD = 'r3al"to\\ken/with&odd=signs+%41:x'
ACCESS, REFRESH = "r3alM1ntedAccess0123456789", "r3alM1ntedRefresh0123456789"
REAL = [*AWS.values(), KEY, AWKWARD, ACCESS, REFRESH]

PLUGIN = """
from exeat.plugin import CredentialKind, Material

class Reversed(CredentialKind):
    suffix: str

    def derive(self, material, context):
        return Material(material.value[::-1] + self.suffix.encode())
"""


class World:
    """One sidecar, with a secret of each kind and a host for each."""

    def __init__(self, served, api, mutual, key, http2):
        self.http2 = http2
        self.served, self.api, self.mutual, self.env = served, api, mutual, served.env
        self.seen, self.hidden = [json.dumps(served.env)], [*REAL, *key.split("\n")[2:-2]]

    def url(self, name, path="/"):
        return f"https://{name}.test:{(self.mutual if name == 'mtls' else self.api).port}{path}"

    def client(self):
        trust = ssl.create_default_context(cafile=self.env["SSL_CERT_FILE"])
        proxy = self.env["HTTPS_PROXY"]
        return httpx.Client(proxy=proxy, verify=trust, trust_env=False, http2=self.http2)

    def send(self, method, name, path="/", **options):
        with self.client() as client:
            answer = client.request(method, self.url(name, path), **options)
        assert (answer.http_version == "HTTP/2") is self.http2
        self.seen += answer.text, str(answer.headers)
        return answer

    def boto(self, source):
        start = "import boto3, io\nclient = lambda name, **more: boto3.client("
        start += f"name, 'eu-west-1', endpoint_url={self.url('aws')!r}, **more)\n"
        environ = self.served.environ | {
            "AWS_CA_BUNDLE": self.env["SSL_CERT_FILE"],
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-c", start + source]
        done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=120)
        self.seen += done.stdout, done.stderr
        assert done.returncode == 0, done.stderr
        return done.stdout

    def leaks(self):
        files = [path for path in self.served.project.folder.rglob("*") if path.is_file()]
        texts = [*self.seen, *(path.read_bytes().decode("latin-1") for path in files)]
        return [value for value in self.hidden if any(value in text for text in texts)]


@contextmanager
def serving(folder, ca, engine, granted=None):
    names = ["aws", "hook", "body", "oauth", "plugin", "mtls"]
    certificate, key = (path.read_text() for path in ca.issue("client.test"))
    demanding = ca.server_context("mtls.test")
    demanding.verify_mode = ssl.CERT_REQUIRED
    demanding.load_verify_locations(ca.file)
    plugin = folder / "plugin"
    (plugin / "acme-1.dist-info").mkdir(parents=True)
    (plugin / "acme.py").write_text(PLUGIN)
    (plugin / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (plugin / "acme-1.dist-info/entry_points.txt").write_text(
        "[exeat.credential_kinds]\nreversed = acme:Reversed\n"
    )
    tls = ca.server_context(*(f"{name}.test" for name in names))
    with Upstream(tls) as api, Upstream(demanding) as mutual:
        hosts = {n: f"{n}.test:{(mutual if n == 'mtls' else api).port}" for n in names}
        places = {"form_fields": "token", "json_fields": "auth.key", "path_prefix": "/bot{token}"}
        mints = {"mints": ["access_token", "refresh_token"], "form_fields": "refresh_token"}
        keys = {
            "aws": {"kind": "aws", "source": "env:R_AWS"},
            "hook": {"kind": "hmac", "source": "env:R_KEY", "header": "X-Sig", "prefix": "sha256="},
            "body": {"source": "env:R_ODD", "env": "BODY", **places},
            "oauth": {"source": "env:R_KEY", "env": "CLIENT", **mints},
            "plugin": {"kind": "reversed", "source": "env:R_KEY", "env": "PLUGIN", "suffix": "!"},
            "mtls": {"kind": "client-certificate", "source": "env:R_PEM"},
        }
        http2 = engine == "mitmproxy"  # boto3 still speaks HTTP/1.1 to it
        rules = [
            {"host": host, "addresses": ["127.0.0.1/32"], "http2": http2} for host in hosts.values()
        ]
        config = {
            "secrets": {name: keys[name] | {"hosts": hosts[name]} for name in names},
            "agents": {"lead": {"allow": rules, "secrets": names if granted is None else granted}},
            "upstream": {"ca_file": ca.file, "hosts": {f"{n}.test": "127.0.0.1" for n in names}},
        }
        env = {"R_AWS": json.dumps(AWS), "R_KEY": KEY, "R_ODD": AWKWARD, "R_PEM": certificate + key}
        project = Project(folder, config, env | {"PYTHONPATH": f"{ROOT}:{plugin}"})
        with project.serve("lead", "--engine", engine) as served:
            yield World(served, api, mutual, key, http2)


@pytest.fixture(scope="module", params=["auto", "mitmproxy"])
def running(request, tmp_path_factory, ca):
    with serving(tmp_path_factory.mktemp("kinds"), ca, request.param) as world:
        yield world


@pytest.fixture
def world(running):
    yield running
    running.api.reset()
    assert running.leaks() == []


def echo(request, wire):
    return reply(request.head + request.body)


def signed_by_aws_keys(request):
    """Signature Version 4, from AWS's description, with no SDK."""
    key_id, scope, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
        request["Authorization"],
    ).groups()
    path, _, query = request.target.partition("?")
    lines = [
        request.method,
        path if "/s3/" in scope else quote(path),
        "&".join(sorted(p if "=" in p else p + "=" for p in query.split("&") if p)),
        "".join(f"{name}:{request[name]}\n" for name in names.split(";")),
        names,
        request["X-Amz-Content-SHA256"] or hashlib.sha256(request.body).hexdigest(),
    ]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = b"AWS4" + AWS["SecretAccessKey"].encode()
    for part in [
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{request['X-Amz-Date']}\n{scope}\n{digest}",
    ]:
        key = hmac.digest(key, part.encode(), "sha256")
    shown = (key_id, request["X-Amz-Security-Token"], signature)
    return shown == (AWS["AccessKeyId"], AWS["SessionToken"], key.hex()) and "host" in names


def test_boto3_uploads_100_mb_and_calls_other_services(world):
    def aws(request, wire):
        if not signed_by_aws_keys(request):
            return reply(status=403)
        if request.target.endswith("?uploads"):
            return reply("<Result><UploadId>7</UploadId></Result>")
        return reply("{}" if "functions" in request.target else "<Result/>", 200, {"ETag": "e"})

    world.api.answer = aws
    before = world.served.peak_memory()
    world.boto(
        "client('s3').upload_fileobj(io.BytesIO(bytes(100_000_000)), 'bucket', 'a b/c+d')\n"
        "client('s3').put_object(Bucket='bucket', Key='whole', Body=bytes(50_000_000))\n"
        "client('lambda').invoke(FunctionName='a:b', Payload=b'[1]')"
    )
    assert sum(len(each.body) for each in world.api.requests) > 150_000_000
    assert world.api.requests[-1].body == b"[1]"
    assert world.served.peak_memory() - before < 40_000_000


def aws_header(world, algorithm="AWS4-HMAC-SHA256", service="s3"):
    scope = f"{world.env['AWS_ACCESS_KEY_ID']}/20260101/eu-west-1/{service}/aws4_request"
    rest = f"SignedHeaders=host, Signature={'0' * 64}"
    return {"Authorization": f"{algorithm} Credential={scope}, {rest}"}


def test_an_echoed_aws_signature_is_masked(world):
    world.api.answer = echo
    answer = world.send("GET", "aws", headers=aws_header(world))
    assert signed_by_aws_keys(world.api.requests[0])
    assert f"Signature={'*' * 64}" in answer.text


def test_what_cannot_be_signed_again_is_refused_by_name(world):
    chunks = {"X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}
    scope = f"{world.env['AWS_ACCESS_KEY_ID']}/20260101/eu-west-1/s3/aws4_request"
    for named, options in {
        "signed chunks": {"headers": aws_header(world) | chunks},
        "SigV4a": {"headers": aws_header(world, "AWS4-ECDSA-P256-SHA256")},
        "presigned URL": {"params": {"X-Amz-Credential": scope}},
        "CreateSession": {"headers": aws_header(world, service="s3express"), "params": "session"},
        "STS": {"headers": aws_header(world, service="sts"), "data": {"Action": "GetSessionToken"}},
    }.items():
        assert named in world.send("POST", "aws", **options).json()["reason"]
    assert world.api.requests == []


def test_each_body_on_a_connection_gets_its_own_hmac(world):
    world.api.answer = echo
    with world.client() as client:
        for body in (b"one", b"two", b"x" * 300_000):
            answer = client.post(world.url("hook"), content=body, headers={"X-Sig": "mine"})
            expected = hmac.new(KEY.encode(), body, "sha256").hexdigest()
            assert world.api.requests[-1]["X-Sig"] == f"sha256={expected}"
            assert world.api.requests[-1].body == body
            assert expected not in answer.text
    assert world.served.project.row(host="hook.test").secrets == ("hook",)


def test_a_client_certificate_is_shown(world):
    world.mutual.answer = lambda _, wire: reply(str(wire.sock.getpeercert()["subject"]))
    assert "client.test" in world.send("GET", "mtls").text


def test_an_agent_without_the_grant_gets_no_certificate_or_signature(tmp_path, ca):
    with serving(tmp_path, ca, "auto", granted=[]) as world:
        assert world.send("GET", "mtls").status_code == 502
        assert world.mutual.requests == []
        world.send("POST", "hook", content=b"one")
        assert world.api.requests[0]["X-Sig"] is None
        for place in ({"path": "/botsomebody-elses/send"}, {"data": {"token": "somebody-elses"}}):
            assert (
                world.send("POST", "body", **place).headers["Exeat-Denied"] == "foreign_credential"
            )


def test_only_the_declared_field_or_segment_is_swapped(world):
    world.api.answer, ours = echo, world.env["BODY"]
    world.send("POST", "body", data={"note": ours, "token": ours})
    world.send("POST", "body", json={"key": ours, "auth": {"key": ours}, "n": 10**30})
    world.send("GET", "body", f"/bot{ours}/send/{ours}")

    form, document, path = world.api.requests
    assert parse_qs(form.body.decode()) == {"note": [ours], "token": [AWKWARD]}
    assert document.json() == {"key": ours, "auth": {"key": AWKWARD}, "n": 10**30}
    assert [*map(unquote, path.target.split("/"))] == ["", f"bot{AWKWARD}", "send", ours]
    assert not any("r3al" in text for text in world.seen)
    row = world.served.project.row(path=f"/bot{ours}/send/{ours}")
    assert (row.secrets, row.bytes_sent) == (("body",), len(path.head))


def test_another_credential_in_a_declared_field_is_refused(world):
    answer = world.send("POST", "body", data={"token": "somebody-elses"})
    assert answer.json()["code"] == "foreign_credential"


@pytest.mark.parametrize("path", ["/%62otsomebody-elses/send", "//botsomebody-elses/send"])
def test_another_credential_is_found_however_the_path_is_spelt(world, path):
    assert world.send("GET", "body", path).headers["Exeat-Denied"] == "foreign_credential"


FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("types", "body"),
    [
        ([FORM], '{"comment": "&token=OURS&"}'),
        ([FORM], '{"a": "=", "comment": "&token=OURS&x="}'),
        ([f"{FORM}; charset=utf-16le"], "n\0o\0t\0e\0=\0&token=OURS"),
        (["application/json; charset=cp037"], '{"auth": {"key": "OURS"}}'),
        ([f"{FORM};", "text/plain"], "token=OURS"),
        (["text/plain, application/json"], '{"auth": {"key": "OURS"}}'),
    ],
)
def test_a_body_that_could_be_read_in_another_way_gets_no_secret(world, types, body):
    headers = [("Content-Type", each) for each in types]
    content = body.replace("OURS", world.env["BODY"])
    answer = world.send("POST", "body", headers=headers, content=content)
    assert b"r3al" not in world.api.received
    assert answer.json()["code"] == "unsafe_for_secret"


def test_a_form_from_curl_or_java_is_swapped(world):
    headers = {"Content-Type": f"{FORM}; charset=ISO-8859-1"}
    content = f'a[0]={{"text": "b c"}}&flag&token={world.env["BODY"]}'
    world.send("POST", "body", headers=headers, content=content)
    assert parse_qs(world.api.requests[0].body.decode())["token"] == [AWKWARD]


def test_minted_tokens_stay_outside_and_their_placeholders_work(world):
    minted = {"access_token": ACCESS, "refresh_token": REFRESH, "expires_in": 60}
    world.api.answer = reply(json.dumps(minted))
    login = ("app", world.env["CLIENT"])
    given = world.send("POST", "oauth", "/token", auth=login).json()
    assert given["expires_in"] == 60

    world.api.answer = reply(f"access_token={ACCESS}2&scope=a")
    form = {"refresh_token": given["refresh_token"]}
    renewed = parse_qs(world.send("POST", "oauth", "/token", data=form).text)["access_token"][0]
    assert world.api.requests[-1].body == f"refresh_token={REFRESH}".encode()

    world.api.answer = echo
    for placeholder, real in ((given["access_token"], ACCESS), (renewed, f"{ACCESS}2")):
        bearer = {"Authorization": f"Bearer {placeholder}"}
        world.send("GET", "oauth", headers=bearer)
        assert world.api.requests[-1]["Authorization"] == f"Bearer {real}"
    assert world.send("GET", "body", headers=bearer).json()["code"] == "placeholder_misuse"

    world.api.answer = reply("<access_token>another-r3al-token</access_token>")
    with pytest.raises(httpx.HTTPError):  # refused or, if its head has gone, cut off
        world.send("POST", "oauth", "/token", auth=login).raise_for_status()


def test_a_sandbox_uses_them_and_holds_no_real_value(world):
    world.api.answer = world.mutual.answer = echo
    script = f"""
        curl -fsS {world.url("mtls")} && curl -fsS -d one {world.url("hook")} || exit
        curl -fsS -d "token=$BODY" {world.url("body")} || exit
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -rs "" "$HOME" .; true
    """
    done = world.served.project.exeat("run", "--agent", "lead", "--", "sh", "-c", script)
    world.seen += done.stdout, done.stderr
    assert done.returncode == 0, done.stderr
    assert "AWS_SECRET_ACCESS_KEY=" in done.stdout
    assert "X-Sig: sha256=****" in done.stdout


def test_a_package_adds_a_kind_by_its_entry_point(world):
    world.api.answer = echo
    answer = world.send("GET", "plugin", headers={"Authorization": world.env["PLUGIN"]})
    assert world.api.requests[0]["Authorization"] == KEY[::-1] + "!"
    assert KEY[::-1] not in answer.text
