"""A real `exeat serve --gateway`, and a sandbox that speaks to it byte by byte.

with Gateway(project) as gateway:
    guest = Guest(issue(project, "lead"))
    assert guest.get(gateway, "api.test:443", "/").status == 200
"""

import base64
import re
import socket
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from urllib3.util.ssltransport import SSLTransport

from broker.stores.config import StoresConfig
from broker.stores.opening import open_stores
from exeat.config import load
from exeat.gateway.registry import Registry
from exeat.gateway.terms import Order
from tests.support.serve import Running
from tests.support.wire import PATIENCE, Wire, head


class Gateway(Running):
    def __init__(self, project, *options):
        usual = ("--gateway", "--workers", 1, "--drain", 0, "--admin", "127.0.0.1:0")
        super().__init__(project, project.command("serve", *usual, *options))
        try:
            said = self.wait_for(lambda: re.search(r"serving \S+ on \S+:(\d+),", self.log), "it")
        except BaseException:
            self.stop()
            raise
        self.address = "127.0.0.1", int(said[1])
        self.url = f"https://127.0.0.1:{said[1]}"
        self.admin = "127.0.0.1", int(re.search(r"metrics on \S+:(\d+)", self.log)[1])

    @property
    def workers(self):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())

    def page(self, path):
        """The status and the text."""
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        with opener.open("http://{}:{}".format(*self.admin) + path, timeout=PATIENCE) as reply:
            return reply.status, reply.read().decode()

    def metric(self, name):
        found = re.search(rf"^exeat_{re.escape(name)} (\d+)$", self.page("/metrics")[1], re.M)
        return int(found[1]) if found else 0

    def connect(self):
        return socket.create_connection(self.address, timeout=PATIENCE)


def with_registry(project, work):
    """As `exeat credential` does, with no process to start. A gateway has made the CA."""
    with closing(open_stores(StoresConfig(), project.home)) as stores:
        return work(
            Registry(stores, project.home, (project.home / "keys/gateway-ca.pem").read_bytes)
        )


def issue(project, agent, **order):
    config, order = load(project.file), Order(agent=agent, **order)
    with ThreadPoolExecutor(1) as thread:  # the test's own may be running an event loop
        work = partial(Registry.issue, order=order, config=config, by="ops")
        return thread.submit(with_registry, project, work).result()


def revoke(project, id):
    assert with_registry(project, lambda registry: registry.revoke(id, by="ops"))


def login(password):
    return {"Proxy-Authorization": f"Basic {base64.b64encode(f'x:{password}'.encode()).decode()}"}


def ask(wire, line, headers, body=b""):
    wire.send(head(f"{line} HTTP/1.1", {"Content-Length": len(body), **headers}) + body)
    return wire.read_body(wire.read_head())


class Guest:
    def __init__(self, issued):
        self.id, self.password = issued.credential.id, issued.password
        self.env, self.login = issued.environment, login(issued.password)
        self.trust = ssl.create_default_context(cadata=issued.ca_pem)

    def secured(self, gateway):
        return self.trust.wrap_socket(gateway.connect(), server_hostname="127.0.0.1")

    def tunnel(self, gateway, host):
        """TLS inside TLS. Returns the reply instead if the CONNECT is refused."""
        outer = Wire(self.secured(gateway))
        outer.send(head(f"CONNECT {host} HTTP/1.1", {"Host": host, **self.login}))
        if (answer := outer.read_head()).status != 200:
            with outer:
                return outer.read_body(answer)
        return Wire(SSLTransport(outer.sock, self.trust, server_hostname=host.partition(":")[0]))

    def get(self, gateway, host, path="/", token=None, method="GET"):
        wire = self.tunnel(gateway, host)
        if not isinstance(wire, Wire):
            return wire
        with wire:
            bearer = {"Authorization": f"Bearer {token}"} if token else {}
            return ask(wire, f"{method} {path}", {"Host": host, **bearer})
