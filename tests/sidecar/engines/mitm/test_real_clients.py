"""curl, httpx, grpcio and grpcurl, over HTTP/2."""

import json
import queue
import random
import subprocess
from pathlib import Path

import grpc
import httpx
import pytest

from tests.support.programs import program
from tests.support.upstream import reply
from tests.support.wire import PATIENCE

BULK = random.Random(2).randbytes(3_000_000)


def run(sidecar, name, *options, stdin=b""):
    return subprocess.run(
        [program(name), *map(str, options)],
        env=sidecar.served.environ,
        input=stdin,
        capture_output=True,
        timeout=PATIENCE,
    )


def curl(sidecar, *options, stdin=b""):
    report = "%{stderr}%{http_version} %{http_code}"
    return run(sidecar, "curl", "-sS", "--http2", "-w", report, *options, stdin=stdin)


@pytest.fixture
def browser(sidecar):
    sidecar.trust.set_alpn_protocols(["h2"])
    proxy = sidecar.env["HTTPS_PROXY"]
    with httpx.Client(http2=True, proxy=proxy, verify=sidecar.trust, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def channel(bed, sidecar):
    roots = grpc.ssl_channel_credentials(Path(sidecar.env["SSL_CERT_FILE"]).read_bytes())
    options = [("grpc.http_proxy", sidecar.env["HTTPS_PROXY"])]
    with grpc.secure_channel(bed.grpc.authority, roots, options) as channel:
        yield channel


def test_curl_uploads_from_a_pipe_and_downloads(bed, sidecar):
    bed.h1.answer = lambda request, wire: reply(request.body)

    done = curl(sidecar, "-T-", "-H", ": ".join(sidecar.bearer), f"{bed.h1.url}/up", stdin=BULK)

    assert done.stderr == b"2 200"
    assert done.stdout == BULK
    assert bed.h1.requests[0]["Authorization"] == f"Bearer {bed.token}"


def test_curl_reads_why_its_upload_was_refused(bed, sidecar):
    done = curl(sidecar, "--data-binary", "@-", f"{bed.h1.url}/private/a", stdin=BULK)

    assert (done.returncode, done.stderr) == (0, b"2 403")
    assert json.loads(done.stdout)["code"] == "denied_by_rule"


def test_curl_fails_on_a_reply_that_was_cut(bed, sidecar):
    def half(request, wire):
        wire.send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhalf\n\r\n")
        raise EOFError

    bed.h1.answer = half

    assert curl(sidecar, bed.h1.url).returncode == 92  # CURLE_HTTP2_STREAM


def test_httpx_is_refused_one_upload_and_makes_the_next(bed, browser):
    bed.h1.answer = lambda request, wire: reply(request.body)

    refused = browser.post(f"{bed.h1.url}/private/a", content=BULK)
    allowed = browser.post(f"{bed.h1.url}/up", content=BULK)

    assert refused.json()["code"] == "denied_by_rule"
    assert (allowed.http_version, allowed.content) == ("HTTP/2", BULK)


def test_a_unary_call_has_its_secret_swapped_and_its_trailers_scrubbed(bed, sidecar, channel):
    say = channel.unary_unary("/Echo/Say")

    answer, call = say.with_call(BULK, metadata=[sidecar.bearer], timeout=PATIENCE)

    assert answer == BULK
    assert bed.grpc.calls[0][1]["authorization"] == f"Bearer {bed.token}"
    seen = dict(call.trailing_metadata())["x-seen"]
    assert seen.startswith("Bearer ") and bed.token not in seen
    assert sidecar.row(path="/Echo/Say").bytes_sent > len(BULK)


def test_a_conversation_goes_on_while_its_neighbour_is_refused(bed, channel):
    outbox = queue.Queue()
    answers = channel.stream_stream("/Echo/Chat")(iter(outbox.get, None), timeout=PATIENCE)
    outbox.put(b"one")
    assert next(answers) == b"one"

    with pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary("/Echo/Private")(b"psst", timeout=PATIENCE)

    assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert refused.value.details().startswith("exeat: denied_by_rule: ")
    outbox.put(b"two")
    assert next(answers) == b"two"
    outbox.put(None)
    assert list(answers) == []
    assert dict(answers.trailing_metadata()) == {"x-seen": "none"}
    assert [method for method, _ in bed.grpc.calls] == ["/Echo/Chat"]


def test_the_upstreams_own_grpc_error_passes(channel):
    with pytest.raises(grpc.RpcError) as failed:
        channel.unary_unary("/Echo/Say")(b"fail", timeout=PATIENCE)

    assert failed.value.code() == grpc.StatusCode.NOT_FOUND
    assert failed.value.details() == "no such thing"


def test_grpc_without_tls(bed, sidecar):
    options = [("grpc.http_proxy", sidecar.env["HTTPS_PROXY"])]
    with grpc.insecure_channel(bed.grpc.plain, options) as channel:
        assert channel.unary_unary("/Echo/Say")(b"plain", timeout=PATIENCE) == b"plain"


def test_a_grpc_refusal_keeps_its_http_status_and_header(bed, sidecar):
    client = sidecar.http2(bed.h2)
    fields = bed.h2.fields("/private/a", ("content-type", "application/grpc+proto"), method="POST")

    refused = client.wait_for_end(client.open(fields))

    assert (refused[":status"], refused["exeat-denied"]) == ("403", "denied_by_rule")
    assert (refused["grpc-status"], refused.body) == ("7", b"")
    assert sidecar.row(decision_id=refused["exeat-decision-id"]).path == "/private/a"


def test_grpcurl_calls_and_shows_a_refusal(bed, sidecar, tmp_path):
    (tmp_path / "echo.proto").write_text(
        'syntax = "proto3"; message Note { string text = 1; }\n'
        "service Echo { rpc Say(Note) returns (Note); rpc Private(Note) returns (Note); }"
    )
    options = ["-import-path", tmp_path, "-proto", "echo.proto", "-d", '{"text": "hi"}']

    said = run(sidecar, "grpcurl", *options, bed.grpc.authority, "Echo/Say")
    refused = run(sidecar, "grpcurl", *options, bed.grpc.authority, "Echo/Private")

    assert json.loads(said.stdout) == {"text": "hi"}
    assert b"PermissionDenied" in refused.stderr and b"denied_by_rule" in refused.stderr
