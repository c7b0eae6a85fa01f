"""A running sidecar as a test sees it: from the sandbox's side, through one door."""

import base64
import ipaddress
import secrets
import socket
import ssl
from datetime import UTC, datetime

from broker.audit import audit_rows, segment_files
from policies.errors import Code
from tests.conformance.harness.clients import Http1Client, Http2Client
from tests.conformance.harness.sandbox import Sandbox
from tests.support.programs import wait_until
from tests.support.wire import PATIENCE, Wire, head


class TurnedAway(Exception):
    """The way in would not open. `reply` is the answer to a CONNECT."""

    def __init__(self, reply=None):
        self.reply = reply


class Gate:
    """`exeat` is a `Served`, a `Sandbox`, or anything else with their attributes."""

    def __init__(self, door, exeat):
        self.door, self.exeat, self.project, self.env = door, exeat, exeat.project, exeat.env
        self.reloaded = False
        self._wires = []
        self._marks = {}
        self._since = datetime.now(UTC)
        self._trust = ssl.create_default_context(cafile=self.env["SSL_CERT_FILE"])
        self._trust.verify_flags |= ssl.VERIFY_X509_STRICT

    @classmethod
    def start(cls, door, project, *options):
        if door.way == "captured":
            return cls(door, Sandbox(project, "worker", *door.options, *options))
        return cls(door, project.serve("worker", *door.options, *options))

    @property
    def bearer(self):
        return {"Authorization": f"Bearer {self.env['TOKEN']}"}

    @property
    def is_as_started(self):
        return not self.reloaded and self.exeat.process.poll() is None

    def configure(self, config):
        """Start afresh under `config`, as a project whose accounts and revocations are its own."""
        self.reload({"project": f"test-{secrets.token_hex(4)}", **config})

    def reload(self, config):
        self.reloaded = True
        verdict = self.exeat.reload({"project": self.project.name, **config})
        assert verdict.startswith("reloaded"), verdict

    def hang_up(self):
        while self._wires:
            self._wires.pop().close()

    # Requests.

    def get(self, site, path="/", headers=()):
        return self.open(site).get(path, headers)

    def request(self, site, method, path="/", headers=(), body=None):
        return self.open(site).request(method, path, headers, body)

    def open(self, site, *, name=None, alpn=None):
        """A client on a new connection. `name` is the one that it expects a certificate for."""
        if self.door.way == "absolute":
            client = Http1Client(self.to_proxy(), site.scheme, str(site))
            client.absolute = True
            return client
        wire, http2 = self.dial(site.host, site.port), self.door.http2
        if site.scheme == "https":
            context = self.tls_context(alpn)
            wire.sock = context.wrap_socket(wire.sock, server_hostname=name or site.host)
            http2 = wire.sock.selected_alpn_protocol() == "h2"
            assert alpn or http2 == self.door.http2
        return (Http2Client if http2 else Http1Client)(wire, site.scheme, str(site))

    def tls_context(self, alpn=None):
        self._trust.set_alpn_protocols(alpn or ["h2" if self.door.http2 else "http/1.1"])
        return self._trust

    # The ways in.

    def dial(self, host, port, password=None):
        """A connection that the client takes to lead to `host`."""
        if self.door.way == "captured":
            try:
                return self._wire(self.exeat.open("connect", host.strip("[]"), port))
            except ConnectionError:
                raise TurnedAway from None
        wire = self.to_proxy()
        (_socks if self.door.way == "socks" else _connect)(wire, host, port, password)
        return wire

    def to_proxy(self):
        return self._wire(socket.create_connection(self.exeat.proxy))

    def admin(self, path):
        wire = self._wire(socket.create_connection(self.exeat.admin))
        return Http1Client(wire, "http", "sidecar").get(path)

    def _wire(self, sock):
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._wires.append(Wire(sock))
        return self._wires[-1]

    # The record.

    def refusal(self, reply):
        """The code of a refusal, once it is seen to have the published form and to be recorded."""
        code = reply["Exeat-Denied"]
        assert code, f"not refused: {reply.head!r}"
        body = reply.json()
        assert body.keys() == {"code", "reason", "hint", "decision_id"}
        assert (body["code"], reply.status) == (code, Code(code).status)
        assert body["reason"]
        row = self.row(decision_id=body["decision_id"])
        assert (row.code, row.status) == (code, reply.status)
        return code

    def row(self, **wanted):
        """This test's latest audit row with these values, once its request has ended."""
        return wait_until(lambda: self.ended(**wanted), f"an audit row with {wanted}")

    def ended(self, **wanted):
        rows = self._rows(wanted)
        return rows and rows[-1].outcome not in ("open", "unknown") and rows[-1]

    def rows(self, count, **wanted):
        """This test's audit rows with these values, which must come to exactly `count`."""
        wait_until(lambda: len(self._rows(wanted)) >= count, f"{count} audit rows with {wanted}")
        rows = self._rows(wanted)
        assert len(rows) == count
        return rows

    def _rows(self, wanted):
        """Read from an excerpt of the journal, since a shared sidecar's is long."""
        excerpt = self.project.folder / "excerpt"
        (excerpt / "journal").mkdir(parents=True, exist_ok=True)
        for path in segment_files(self.project.home):
            with path.open("rb") as file:
                size, contexts = self._marks.get(path, (0, b""))
                file.seek(size)
                (excerpt / "journal" / path.name).write_bytes(contexts + file.read())
        rows = [
            row for row in audit_rows(excerpt) if datetime.fromisoformat(row.time) > self._since
        ]
        return [row for row in rows if all(getattr(row, k) == v for k, v in wanted.items())]

    def forget_rows(self):
        self._since = datetime.now(UTC)
        for path in segment_files(self.project.home):
            size, contexts = self._marks.get(path, (0, b""))
            with path.open("rb") as file:
                file.seek(size)
                for line in filter(lambda line: line.endswith(b"\n"), file):
                    size += len(line)
                    contexts += line if b'"type":"context"' in line else b""
            self._marks[path] = size, contexts


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _connect(wire, host, port, password):
    login = {"Proxy-Authorization": basic("exeat", password)} if password else {}
    target = f"{host}:{port}".encode().decode("latin-1")
    wire.send(head(f"CONNECT {target} HTTP/1.1", login))
    if (reply := wire.read_head()).status != 200:
        raise TurnedAway(wire.read_body(reply))


def _socks(wire, host, port, password):
    """RFC 1928 and RFC 1929."""
    method = b"\2" if password else b"\0"
    wire.send(b"\5\1" + method)
    if wire.read(2) != b"\5" + method:
        raise TurnedAway
    if password:
        wire.send(b"\1" + _counted("exeat") + _counted(password))
        if wire.read(2) != b"\1\0":
            raise TurnedAway
    try:
        address = ipaddress.ip_address(host.strip("[]").replace("%", " "))  # a zone needs a name
        target = (b"\1" if address.version == 4 else b"\4") + address.packed
    except ValueError:
        target = b"\3" + _counted(host)
    wire.send(b"\5\1\0" + target + port.to_bytes(2))
    if wire.read(10)[:2] != b"\5\0":
        raise TurnedAway


def _counted(text):
    return bytes([len(text.encode())]) + text.encode()
