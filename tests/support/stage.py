"""One client in `exeat run`, with the servers that it may reach.

api = stage.site("api.test")
stage.run("sh", "-c", f'curl -H "Authorization: Bearer $TOKEN" {api.url}')
assert api.requests[0]["Authorization"] == f"Bearer {TOKEN}"
"""

import sys
from contextlib import ExitStack
from textwrap import dedent

from tests.support.programs import program
from tests.support.serve import Project
from tests.support.upstream import Upstream

TOKEN = "ghp_R3alR3alT0kenT0ken9x8y7z6w5v4u3t2s1Q"
LOOPBACK = ["127.0.0.1/32"]


class Stage(ExitStack):
    """The agent holds one secret, which is good for every site served over TLS."""

    def __init__(self, folder, ca):
        super().__init__()
        self.folder, self.ca = folder, ca
        self.project = Project(folder, {}, env={"REAL_TOKEN": TOKEN})
        self.work = self.project.work
        self.secret = {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": []}
        self._rules = []

    def site(self, host, *, tls=True, **rule):
        """A new `Upstream` that the agent may reach, at its `url`."""
        server = self.enter_context(Upstream(self.ca.server_context(host) if tls else None))
        server.url = self.allow(host, server.port, tls=tls, **rule)
        return server

    def allow(self, host, port, *, tls=True, **rule):
        """Returns the URL."""
        self._rules.append({"host": f"{host}:{port}", "addresses": LOOPBACK, **rule})
        if tls:
            self.secret["hosts"].append(f"{host}:{port}")
        return f"{'https' if tls else 'http'}://{host}:{port}"

    def write(self, name, text):
        (self.work / name).write_text(dedent(text))

    def configure(self):
        """Write exeat.yaml, in which the agent is `client`."""
        secrets = {"token": self.secret} if self.secret["hosts"] else {}
        hosts = {rule["host"].partition(":")[0]: "127.0.0.1" for rule in self._rules}
        self.project.write(
            {
                "secrets": secrets,
                "agents": {"client": {"allow": self._rules, "secrets": list(secrets)}},
                "upstream": {"ca_file": self.ca.file, "hosts": hosts},
            }
        )

    def run(self, name, *words, env=()):
        """The output of a program that succeeds, and that asks for nothing but what is allowed."""
        program(name)
        self.configure()
        options = [f"--env={setting}" for setting in env]
        done = self.project.exeat("run", "--agent", "client", *options, "--", name, *words)
        assert done.returncode == 0, done.stdout + done.stderr
        assert TOKEN not in done.stdout + done.stderr
        assert self.project.rows(decision="deny") == []
        return done.stdout

    def shell(self, script, *, needs, env=()):
        program(needs)
        return self.run("sh", "-ec", dedent(script), env=env)

    def python(self, source, *words, env=()):
        return self.run(sys.executable, "-c", dedent(source), *words, env=env)
