"""The rules that `exeat pod init` installs, in a real kernel, between a pod and its node."""

import ctypes
import os
import select
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from exeat.kubernetes.layout import ADMIN_PORT, DNS_PORT, PROXY_PORT, TRANSPARENT_PORT
from tests.support.networks import NODE, NODE_V6, Node
from tests.support.programs import PATH, ROOT, program
from tests.support.serve import EXEAT

SIDECAR, WORKLOAD = 15001, 1000
DECLARED = 8080
TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM
SO_ORIGINAL_DST = 80
WAIT = 10  # for what must come; what must not is followed by something that must


def init(*options, **variables):
    variables |= {"PATH": PATH, "PYTHONPATH": str(ROOT)}
    command = [*EXEAT, "pod", "init", "--user", str(SIDECAR), *options]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


@pytest.fixture(scope="module")
def networks():
    program("nft")
    with Node() as node, node.plug() as pod:
        with pod.entered():
            Path("/proc/sys/net/ipv4/ping_group_range").write_text("0 0")
            for stale in (["--inbound", "9999"], []):  # an init container may run twice
                done = init("--inbound", str(DECLARED), *stale, KUBERNETES_SERVICE_HOST=NODE)
                assert done.returncode == 0, done.stderr
        yield node, pod


@contextmanager
def acting_as(user):
    """The file-system user is this thread's alone, and is whom nftables takes for the owner."""
    ctypes.CDLL(None).setfsuid(user)
    try:
        yield
    finally:
        ctypes.CDLL(None).setfsuid(0)


class Sockets(ExitStack):
    def __init__(self, node, pod):
        super().__init__()
        self.node, self.pod = node, pod

    def of(self, user, kind=TCP, toward=NODE, protocol=0):
        """In the pod, or with no `user` on the node."""
        family = socket.AF_INET6 if ":" in toward else socket.AF_INET
        with (self.pod if user else self.node).entered(), acting_as(user or 0):
            made = self.enter_context(socket.socket(family, kind, protocol))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.settimeout(WAIT)
        return made

    def listener(self, user, host, port=0, kind=TCP):
        made = self.of(user, kind, host)
        made.bind((host, port))
        if kind == TCP:
            made.listen()
        return made

    def accept(self, listener):
        with acting_as(os.fstat(listener.fileno()).st_uid):
            return self.enter_context(listener.accept()[0])

    def converse(self, client, address, listener):
        client.connect(address)
        server = self.accept(listener)
        client.sendall(b"ping")
        server.sendall(server.recv(4))
        assert client.recv(4) == b"ping"
        return server


@pytest.fixture
def sockets(networks):
    with Sockets(*networks) as made:
        yield made


def is_waiting(listener):
    return bool(select.select([listener], [], [], 0)[0])


def test_tcp_is_captured_with_its_destination(sockets):
    outside = sockets.listener(None, NODE)
    transparent = sockets.listener(SIDECAR, "127.0.0.1", TRANSPARENT_PORT)
    captured = sockets.converse(sockets.of(WORKLOAD), outside.getsockname(), transparent)
    original = captured.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
    assert (socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])) == outside.getsockname()
    assert not is_waiting(outside)


def test_with_no_sidecar_there_is_no_network(sockets):
    outside = sockets.listener(None, NODE)
    with pytest.raises(ConnectionRefusedError):
        sockets.of(WORKLOAD).connect(outside.getsockname())


def test_dns_is_captured_over_both_protocols(sockets):
    resolver = sockets.listener(None, NODE, 53, UDP)
    ours, client = sockets.listener(SIDECAR, "127.0.0.1", DNS_PORT, UDP), sockets.of(WORKLOAD, UDP)
    client.sendto(b"query", (NODE, 53))
    ours.sendto(b"answer", ours.recvfrom(16)[1])
    assert client.recvfrom(16) == (b"answer", (NODE, 53))
    assert not is_waiting(resolver)
    stream = sockets.listener(SIDECAR, "127.0.0.1", DNS_PORT)
    sockets.converse(sockets.of(WORKLOAD), (NODE, 53), stream)


def test_what_is_captured_stays_in_the_pod_even_from_a_socket_tied_to_its_interface(sockets):
    with sockets.node.entered():  # as kube-proxy sets it
        Path("/proc/sys/net/ipv4/conf/all/route_localnet").write_text("1")
    datagrams = sockets.listener(None, "0.0.0.0", DNS_PORT, UDP)
    stream = sockets.listener(None, "0.0.0.0", TRANSPARENT_PORT)
    for kind in (UDP, TCP):
        tied = sockets.of(WORKLOAD, kind)
        tied.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        tied.setblocking(False)
        with suppress(OSError):
            tied.connect((NODE, 53 if kind == UDP else 443))
            tied.send(b"workload")
    sockets.of(SIDECAR, UDP).sendto(b"sidecar", (NODE, DNS_PORT))
    assert datagrams.recv(16) == b"sidecar"
    assert not is_waiting(stream)


@pytest.mark.parametrize("host", [NODE, NODE_V6])
def test_only_the_sidecar_sends_udp(sockets, host):
    outside = sockets.listener(None, host, 0 if host == NODE else 53, UDP)
    with pytest.raises(PermissionError):
        sockets.of(WORKLOAD, UDP, host).sendto(b"workload", outside.getsockname())
    sockets.of(SIDECAR, UDP, host).sendto(b"sidecar", outside.getsockname())
    assert outside.recv(16) == b"sidecar"


def test_only_the_sidecar_pings(sockets):
    echo = b"\x08\0\0\0\0\0\0\1data"
    with pytest.raises(PermissionError):
        sockets.of(WORKLOAD, UDP, protocol=socket.IPPROTO_ICMP).sendto(echo, (NODE, 0))
    (own := sockets.of(SIDECAR, UDP, protocol=socket.IPPROTO_ICMP)).sendto(echo, (NODE, 0))
    assert own.recv(64).endswith(b"data")


def test_only_the_sidecar_has_ipv6(sockets):
    outside = sockets.listener(None, NODE_V6)
    with pytest.raises(ConnectionRefusedError):
        sockets.of(WORKLOAD, TCP, NODE_V6).connect(outside.getsockname())
    assert not is_waiting(outside)
    sockets.converse(sockets.of(SIDECAR, TCP, NODE_V6), outside.getsockname(), outside)


def test_a_port_that_the_sidecar_used_is_no_way_out(sockets):
    resolver = sockets.listener(None, NODE, 53, UDP)
    (own := sockets.of(SIDECAR, UDP)).sendto(b"query", (NODE, 53))
    source = resolver.recvfrom(16)[1]
    resolver.sendto(b"answer", source)
    assert own.recv(16) == b"answer"
    own.close()
    with suppress(PermissionError):
        sockets.listener(WORKLOAD, *source, UDP).sendto(b"leak", (NODE, 53))
    sockets.of(SIDECAR, UDP).sendto(b"next", (NODE, 53))
    assert resolver.recv(16) == b"next"


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "own"])
def test_the_workloads_own_servers_work(sockets, host):
    host = sockets.pod.address if host == "own" else host
    server = sockets.listener(WORKLOAD, host)
    sockets.converse(sockets.of(WORKLOAD, TCP, host), server.getsockname(), server)


def test_the_probe_port_is_for_the_kubelet_and_not_the_workload(sockets):
    admin = sockets.listener(SIDECAR, "0.0.0.0", ADMIN_PORT)
    for host in ("127.0.0.1", "127.0.0.2", sockets.pod.address):
        with pytest.raises(ConnectionRefusedError):
            sockets.of(WORKLOAD).connect((host, ADMIN_PORT))
    sockets.converse(sockets.of(None), (sockets.pod.address, ADMIN_PORT), admin)


def test_a_workload_that_takes_the_probe_port_cannot_speak_through_it(sockets):
    squatter, caller = sockets.listener(WORKLOAD, "0.0.0.0", ADMIN_PORT), sockets.of(None)
    caller.settimeout(0.7)
    with pytest.raises(TimeoutError):
        caller.connect((sockets.pod.address, ADMIN_PORT))
        with sockets.accept(squatter) as accepted:
            accepted.send(b"leak")
        caller.recv(4)  # it is sent again after the close, when the socket has no owner


def test_only_declared_ports_are_open(sockets):
    declared = sockets.listener(WORKLOAD, "0.0.0.0", DECLARED)
    callers = []
    for user, port in ((WORKLOAD, 9999), (SIDECAR, PROXY_PORT)):
        callers.append((caller := sockets.of(None), sockets.listener(user, "0.0.0.0", port)))
        caller.setblocking(False)
        caller.connect_ex((sockets.pod.address, port))
    sockets.converse(sockets.of(None), (sockets.pod.address, DECLARED), declared)
    assert not any(is_waiting(each) for pair in callers for each in pair)


def test_it_refuses_to_run_outside_a_pod(networks):
    with networks[0].plug() as other, other.entered():
        assert "this is not a pod" in init().stderr
        assert "hook output" in init("--print").stdout
        assert not subprocess.check_output([program("nft"), "list", "tables"])
