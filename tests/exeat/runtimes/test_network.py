"""Every address here is dialled inside a sandbox's namespace, where only the test listens."""

import errno
import socket
import uuid

import pytest

from exeat.runtimes.namespace import init, linux, network

PRELUDE = """
import errno, socket
def ask(address, family=socket.AF_INET):
    try:
        with socket.socket(family) as client:
            client.settimeout(5)
            client.connect(address)
            print(client.recv(99).decode() if family == socket.AF_INET else "connected")
    except OSError as error:
        print(errno.errorcode.get(error.errno, "timed out"))
"""


def listen(path):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    return server


def test_every_tcp_connection_leads_to_the_sidecar(box):
    source = """
print(*(name for _, name in socket.if_nameindex()))
ask(("127.0.0.1", 15001))
ask(("127.0.0.1", 53))
ask(("198.18.3.4", 8443))
found = socket.getaddrinfo("db.test", 5432, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
ask(found[0][4])
"""
    interfaces, *answers = box.python(PRELUDE + source).splitlines()
    assert "eth0" not in interfaces
    assert answers == [
        "proxy",
        "dns_tcp",
        "transparent 198.18.3.4:8443",
        "transparent 198.18.0.7:5432",
    ]


def test_udp_and_ipv6_fail_at_once(own_box):
    source = """
assert socket.gethostname() == "exeat"
try:
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("198.18.0.1", 443))
except OSError as error:
    print(errno.errorcode[error.errno])
ask(("2001:db8::1", 443), socket.AF_INET6)
"""
    udp, ipv6 = own_box.python(PRELUDE + source).split()
    assert udp == "EPERM"
    assert ipv6 in ("ENETUNREACH", "EADDRNOTAVAIL", "EAFNOSUPPORT")


def test_localhost_is_the_sandboxs_own(box):
    name = f"\0exeat-{uuid.uuid4().hex}"
    with socket.create_server(("127.0.0.1", 0)) as outside, listen(name):
        source = f"""
ask({outside.getsockname()})
ask({name!r}, socket.AF_UNIX)
server = socket.create_server(("", 80))
socket.create_connection(("localhost", 80)).sendall(b"own")
print(server.accept()[0].recv(3).decode())
"""
        assert box.python(PRELUDE + source).split() == ["ECONNREFUSED", "ECONNREFUSED", "own"]


def test_the_hosts_sockets_are_masked_unless_mounted_by_name(box, monkeypatch):
    (box.work / "node_modules").mkdir()
    monkeypatch.chdir(box.work)
    source = """
import os
print(*(os.path.isfile(path) for path in ("node_modules/deep.sock", "relative.sock")))
own = socket.socket(socket.AF_UNIX)
own.bind("own.sock")
own.listen()
for path in ("node_modules/deep.sock", "relative.sock", "own.sock", "/run/given.sock"):
    ask(path, socket.AF_UNIX)
"""
    given = box.top / "given.sock"
    with listen(box.work / "node_modules/deep.sock"), listen("relative.sock"), listen(given):
        seen = box.python(PRELUDE + source, mounts=[(given, "/run/given.sock", False)]).split()
    assert seen[:2] == ["True", "True"]
    assert "connected" not in seen[2:4]
    assert seen[4:] == ["connected", "connected"]


def test_a_socket_that_appears_later_is_refused_where_landlock_can(own_box):
    try:
        assert linux.call("landlock_create_ruleset", 0, 0, 1) >= 9
    except (OSError, AssertionError):
        pytest.skip("this kernel's Landlock has no rule for sockets")
    process = own_box.start("echo up; read x; curl -sS -m 2 --unix-socket late.sock http://late/")
    assert process.stdout.readline() == "up\n"
    with listen(own_box.work / "late.sock") as server:
        process.communicate("\n")
        assert process.returncode == 7  # curl could not connect
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_without_nftables_there_is_a_warning_and_the_proxy_alone(monkeypatch):
    def unsupported():
        raise OSError(errno.EOPNOTSUPP, "not supported")

    # All that would touch the network of the test's own process is replaced.
    monkeypatch.setattr(socket, "sethostname", lambda name: None)
    monkeypatch.setattr(network, "allow_low_ports", lambda: None)
    monkeypatch.setattr(network, "open_door", lambda: "door")
    monkeypatch.setattr(network, "open_proxy", lambda: "proxy")
    monkeypatch.setattr(network, "_install_rules", unsupported)
    monkeypatch.setattr(network, "_request", lambda *_, **__: pytest.fail("a route was added"))
    warnings = []
    assert init.build_network(warnings) == ["door", "proxy"]
    assert "only clients that honour HTTPS_PROXY" in warnings[0]
