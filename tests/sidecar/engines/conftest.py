"""A served sidecar for each engine, and upstreams that speak HTTP/1.1, HTTP/2 and gRPC."""

import base64
import queue
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from tests.support.ca import Ca
from tests.support.frames import Peer
from tests.support.serve import Project
from tests.support.upstream import Upstream
from tests.support.wire import PATIENCE, Wire, head

TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"


class Site(Upstream):
    def __init__(self, host, tls=None):
        super().__init__(tls)
        self.host, self.authority = host, f"{host}:{self.port}"
        self.scheme = "https" if tls else "http"
        self.url = f"{self.scheme}://{self.authority}"

    def fields(self, path="/", *more, method="GET"):
        pseudo = {":method": method, ":scheme": self.scheme, ":authority": self.authority}
        return [*pseudo.items(), (":path", path), *more]


class Http2Site(Site):
    """The test itself plays the server, on each connection that `accept` returns."""

    def reset(self):
        if hasattr(self, "_over"):
            self._over.set()
        super().reset()
        self._over, self._arrivals = threading.Event(), queue.Queue()
        self.converse = self._hand_over

    def accept(self, settings=None):
        return Peer(self._arrivals.get(timeout=PATIENCE), client=False, settings=settings)

    def _hand_over(self, wire):
        over = self._over
        wire.sock.settimeout(PATIENCE)
        self._arrivals.put(wire)
        over.wait()


class Echo(grpc.GenericRpcHandler):
    """Answers each message with itself, and shows the caller its credential in a trailer."""

    def __init__(self, ca):
        self.calls = []
        self._server = grpc.server(ThreadPoolExecutor(8), [self])
        certificate, key = (file.read_bytes() for file in ca.issue("grpc.test"))
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        self.authority = f"grpc.test:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        self.plain = f"grpc.test:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, call):
        self.calls.append((call.method, dict(call.invocation_metadata)))
        return grpc.stream_stream_rpc_method_handler(self._echo)

    def close(self):
        self._server.stop(0)

    def _echo(self, messages, context):
        credential = dict(context.invocation_metadata()).get("authorization", "none")
        context.set_trailing_metadata([("x-seen", credential)])
        for message in messages:
            if message == b"fail":
                context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
            yield message


class Bed:
    token = TOKEN

    def __init__(self, folders):
        self._folders, self._stack, self._served = folders, ExitStack(), {}
        self.wires = []
        self.ca = ca = Ca(folders.mktemp("ca"))
        self.h1 = Site("h1.test", ca.server_context("h1.test"))
        self.plain = Site("plain.test")
        self.h2 = Http2Site("h2.test", ca.server_context("h2.test", alpn=["h2"]))
        self.h2c = Http2Site("h2c.test")
        self.sites = (self.h1, self.plain, self.h2, self.h2c)
        self.grpc = Echo(ca)
        for each in (*self.sites, self.grpc):
            self._stack.callback(each.close)

    def config(self, **sections):
        hosts = [*(site.authority for site in self.sites), self.grpc.authority, self.grpc.plain]
        names = {host.partition(":")[0] for host in hosts}
        rules = [{"host": host, "addresses": ["127.0.0.1/32"], "http2": True} for host in hosts]
        deny = [{"host": name, "paths": ["/private/**", "/Echo/Private"]} for name in sorted(names)]
        return {
            "secrets": {"token": {"source": "env:REAL", "env": "TOKEN", "hosts": hosts}},
            "agents": {"lead": {"allow": rules, "deny": deny, "secrets": ["token"]}},
            "upstream": {"ca_file": self.ca.file, "hosts": dict.fromkeys(names, "127.0.0.1")},
            **sections,
        }

    def serve(self, engine="auto", **limits):
        """Started once for each set of arguments."""
        key = (engine, *limits.items())
        if key not in self._served:
            config = self.config(limits=limits)
            project = Project(self._folders.mktemp("sidecar"), config, {"REAL": TOKEN})
            served = self._stack.enter_context(project.serve("lead", "--engine", engine))
            self._served[key] = Sidecar(self, served)
        return self._served[key]

    def reset(self):
        while self.wires:
            self.wires.pop().close()
        for site in self.sites:
            site.reset()
        self.grpc.calls.clear()
        for sidecar in self._served.values():
            log = sidecar.served.log
            assert "Traceback" not in log and "internal error" not in log and TOKEN not in log, log

    def close(self):
        self._stack.close()


class Sidecar:
    def __init__(self, bed, served):
        self.served, self.env, self.row = served, served.env, served.project.row
        self.bearer = ("authorization", f"Bearer {served.env['TOKEN']}")
        self.trust = ssl.create_default_context(cafile=self.env["SSL_CERT_FILE"])
        self._bed = bed

    def tunnel(self, site, alpn="http/1.1"):
        wire = Wire(socket.create_connection(self.served.proxy, PATIENCE))
        wire.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._bed.wires.append(wire)
        login = base64.b64encode(f"exeat:{self.served.password}".encode()).decode()
        fields = {"Proxy-Authorization": f"Basic {login}"}
        wire.send(head(f"CONNECT {site.authority} HTTP/1.1", fields))
        assert wire.read_head().status == 200
        if site.tls:
            self.trust.set_alpn_protocols([alpn])
            wire.sock = self.trust.wrap_socket(wire.sock, server_hostname=site.host)
        return wire

    def http2(self, site, settings=None):
        client = Peer(self.tunnel(site, "h2"), client=True, settings=settings)
        client.sync()
        return client


@pytest.fixture(scope="session")
def _bed(tmp_path_factory):
    bed = Bed(tmp_path_factory)
    yield bed
    bed.close()


@pytest.fixture
def bed(_bed):
    yield _bed
    _bed.reset()


@pytest.fixture
def sidecar(bed):
    return bed.serve()
