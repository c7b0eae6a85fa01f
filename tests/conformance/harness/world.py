"""The servers behind the sidecar, and the configuration under which most tests run."""

import socket
from typing import NamedTuple

from tests.support.ca import Ca
from tests.support.upstream import Upstream

TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"
KEY = "k3y&with+odd/chars=and%20more~0123456789"
SHAPED = "a-password-with-no-shape-of-its-own"
PROXY_LOGIN = "exeat:c0rporate-passw0rd"
ENVIRONMENT = {
    "REAL_TOKEN": TOKEN,
    "REAL_KEY": KEY,
    "REAL_SHAPED": SHAPED,
    "REAL_PROXY_LOGIN": PROXY_LOGIN,
}
LOOPBACK = ["127.0.0.1/32"]

# Every name that a test asks for has a fixed answer, so that not even a broken guard looks one up.
NAMES = (
    *("api.test", "other.test", "narrow.test", "git.test", "unlisted.test", "unaddressed.test"),
    *("wild.test", "a.wild.test", "a.b.wild.test", "notwild.test", "a.wild.test.other.test"),
    *("xn--bcher-kva.test", "xn--pi-6kc.test", "h2.test", "db.test", "pinned.test", "proxy.test"),
)


class Site(NamedTuple):
    """A name by which an upstream is reached."""

    host: str
    port: int
    scheme: str
    upstream: Upstream | None = None

    def named(self, host):
        return self._replace(host=host)

    def rule(self, **keys):
        return {"host": str(self), "addresses": LOOPBACK, **keys}

    def __str__(self):
        return f"{self.host}:{self.port}"


class World:
    def __init__(self, folder):
        self.ca = ca = Ca(folder)
        self.stranger_ca = Ca(folder)
        names = (*NAMES, "v6.test", "127.0.0.1", "::1")
        self.certificate = ca.server_context(*names)
        self.upstreams = []

        self.api = self._site("api.test", self.certificate)  # the secrets are for this one
        self.plain = self._site("api.test", None)
        self.other_port = self._site("api.test", self.certificate)  # allowed, but not the secrets
        self.closed_port = self._site("api.test", self.certificate)  # not allowed
        self.other = self.api.named("other.test")
        self.narrow = self.api.named("narrow.test")
        self.git = self.api.named("git.test")
        self.h2 = self._site("h2.test", ca.server_context("h2.test", alpn=["h2", "http/1.1"]))
        self.tcp = self._site("db.test", None)
        self.pinned = self._site("pinned.test", self.certificate)
        self.v6 = self._site("v6.test", self.certificate, "::1") if _has_ipv6() else None
        self._contexts = [upstream.tls for upstream in self.upstreams]

    @property
    def heard(self):
        """Every byte that any upstream has received in this test."""
        return b"".join(upstream.received for upstream in self.upstreams)

    @property
    def dialled(self):
        return sum(len(upstream.connections) for upstream in self.upstreams)

    def config(self, lead=(), worker=(), **sections):
        """The chain is lead/worker. The arguments replace keys of each agent, and of the file."""
        bound = [str(site) for site in (self.api, self.plain, self.git, self.h2)]
        secrets = {
            "token": {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": bound},
            "key": {
                "source": "env:REAL_KEY",
                "env": "KEY",
                "hosts": bound,
                "headers": ["X-Api-Key"],
                "query": ["api_key"],
            },
            "shaped": {
                "source": "env:REAL_SHAPED",
                "env": "SHAPED",
                "hosts": bound,
                "shape": {"prefix": "acme_", "length": 37, "alphabet": "hex"},
            },
        }
        parent = {"allow": self._allow(), "deny": self._deny(), "secrets": list(secrets)}
        child = {"parent": "lead", "allow": "inherit", "secrets": list(secrets)}
        return {
            "agents": {"lead": parent | dict(lead), "worker": child | dict(worker)},
            **sections,
            "secrets": secrets | sections.get("secrets", {}),
            "upstream": {
                "ca_file": self.ca.file,
                "hosts": dict.fromkeys(NAMES, "127.0.0.1") | {"v6.test": "::1"},
                **sections.get("upstream", {}),
            },
        }

    def reset(self):
        for upstream, context in zip(self.upstreams, self._contexts, strict=True):
            upstream.tls = context
            upstream.reset()

    def close(self):
        for upstream in self.upstreams:
            upstream.close()

    def _allow(self):
        api, v6 = self.api, self.v6
        return [
            *(site.rule() for site in (api, self.plain, self.other_port, self.other)),
            *(api.named(host).rule() for host in ("*.wild.test", "bücher.test", "127.0.0.1")),
            *(v6.named(host).rule(addresses=["::1/128"]) for host in ("v6.test", "[::1]") if v6),
            api.rule(paths=["/uploads/**"], other_credentials=True),
            api.named("unaddressed.test").rule(addresses=[]),
            self.narrow.rule(methods=["GET"], paths=["/public/**", "/users/*/profile"]),
            self.narrow.rule(methods=["POST"], paths=["/public/notes"]),
            self.git.rule(git={"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}),
            self.git.rule(git={"repos": ["acme/docs"]}),
            self.h2.rule(http2=True),
            self.tcp.rule(protocol="tcp"),
            self.pinned.rule(protocol="tls"),
        ]

    def _deny(self):
        return [
            {"host": "api.test", "paths": ["/private/**", "/keys.json"]},
            {"host": "api.test", "methods": ["DELETE"]},
            {"host": "git.test", "git": {"repos": ["acme/app"], "push": ["refs/heads/agent/keep"]}},
        ]

    def _site(self, host, tls, address="127.0.0.1"):
        self.upstreams.append(upstream := Upstream(tls, address))
        return Site(host, upstream.port, "https" if tls else "http", upstream)


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True
