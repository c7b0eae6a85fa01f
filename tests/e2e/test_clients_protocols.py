"""gRPC and SSH clients, each in `exeat run` against a real server."""

import getpass
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from tests.support.programs import free_port, program, wait_until
from tests.support.stage import TOKEN

pytestmark = pytest.mark.slow


@pytest.fixture
def echo(stage):
    """A gRPC service that sends each message back twice. Yields its address and callers' tokens."""
    tokens = []

    def twice(message, context):
        tokens.append(dict(context.invocation_metadata())["authorization"])
        yield from (message, message)

    methods = {"Twice": grpc.unary_stream_rpc_method_handler(twice)}
    certificate, key = (path.read_bytes() for path in stage.ca.issue("grpc.test"))
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("Echo", methods)])
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)])
        )
        server.start()
        stage.allow("grpc.test", port, paths=["/Echo/Twice"])
        yield f"grpc.test:{port}", tokens
        server.stop(0).wait()


def test_grpcurl(stage, echo):
    address, tokens = echo
    stage.write(
        "echo.proto",
        """
        syntax = "proto3";
        message Note { string text = 1; }
        service Echo { rpc Twice(Note) returns (stream Note); }
        """,
    )
    script = f"""
        grpcurl -proto echo.proto -H "Authorization: Bearer $TOKEN" \
            -d '{json.dumps({"text": "hello"})}' {address} Echo/Twice
    """
    assert stage.shell(script, needs="grpcurl").count('"text": "hello"') == 2
    assert tokens == [f"Bearer {TOKEN}"]


def test_pythons_grpc(stage, echo):
    address, tokens = echo
    source = """
        import grpc, os, sys
        with grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials()) as channel:
            metadata = [("authorization", "Bearer " + os.environ["TOKEN"])]
            print(*channel.unary_stream("/Echo/Twice")(b"hello", metadata=metadata))
    """
    assert stage.python(source, address) == "b'hello' b'hello'\n"
    assert tokens == [f"Bearer {TOKEN}"]


@pytest.fixture
def sshd(stage):
    """Its port. It lets in one new key, and runs only `tr`. The client's files are in `ssh/`."""
    port, client, log = free_port(), stage.work / "ssh", stage.folder / "sshd.log"
    client.mkdir()
    for key in (stage.folder / "host", client / "id_ed25519"):
        subprocess.run([program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", key], check=True)
    host_key = (stage.folder / "host.pub").read_text()
    (client / "known_hosts").write_text(f"[ssh.test]:{port} {host_key}")
    settings = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": stage.folder / "host",
        "AuthorizedKeysFile": client / "id_ed25519.pub",
        "AuthenticationMethods": "publickey",
        "ForceCommand": "tr a-z A-Z",
        "DisableForwarding": "yes",
        "StrictModes": "no",
        "PidFile": "none",
    }
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(0o755, exist_ok=True)  # as its service would, before starting it
    options = [f"-o{name}={value}" for name, value in settings.items()]
    command = [program("sshd"), "-D", "-f", os.devnull, "-E", log, *options]
    log.touch()
    with subprocess.Popen(command) as server:

        def listening():
            assert server.poll() is None, log.read_text()
            return "Server listening" in log.read_text()

        try:
            wait_until(listening, "sshd to start")
            yield port
        finally:
            server.terminate()


def test_ssh_through_an_opaque_tunnel(stage, sshd):
    stage.allow("ssh.test", sshd, tls=False, protocol="tcp")
    stage.write("input", "hello\n" * 50_000)
    script = f"cp -a ssh ~/.ssh; ssh ssh://{getpass.getuser()}@ssh.test:{sshd} <input"
    assert stage.shell(script, needs="ssh").endswith("HELLO\n" * 50_000)
    row = stage.project.row(host="ssh.test")
    assert (row.protocol, row.outcome) == ("tcp", "complete")
    assert min(row.bytes_sent, row.bytes_received) > 300_000
