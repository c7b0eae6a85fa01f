"""An agent behind a real sidecar, and a person with no browser."""

import http.client
import re
import ssl
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode


class Agent:
    def __init__(self, served, host, port):
        self.served, self._place = served, (host, port)

    def send(self, method, path, body=None, *, host=None):
        """The status, and the code of a refusal."""
        env = self.served.env
        trust = ssl.create_default_context(cafile=env["SSL_CERT_FILE"])
        line = http.client.HTTPSConnection(*self.served.proxy, timeout=60, context=trust)
        password = b64encode(f"agent:{self.served.password}".encode()).decode()
        proof = {"Proxy-Authorization": f"Basic {password}"} if self.served.password else {}
        line.set_tunnel(host or self._place[0], self._place[1], proof)
        try:
            line.request(method, path, body, {"Authorization": f"Bearer {env['KEY']}"})
            reply = line.getresponse()
            reply.read()
            return reply.status, reply.headers["Exeat-Denied"]
        finally:
            line.close()

    def begin(self, *request):
        """A future of what `send` returns."""
        threads = ThreadPoolExecutor(1)
        future = threads.submit(self.send, *request)
        threads.shutdown(wait=False)
        return future


class Visitor:
    """It keeps cookies, and follows no redirect."""

    def __init__(self, fleet, token=None):
        self._fleet, self.cookies = fleet, {}
        if token:
            assert self.post("/sign-in/token", token=token, csrf="").status == 303

    @property
    def csrf(self):
        return re.search(r'name="csrf" value="(\w+)"', self.get("/check").text)[1]

    def get(self, path, headers=None):
        return self._ask("GET", path, None, headers or {})

    def post(self, path, headers=None, **form):
        body = urlencode(form if "csrf" in form else form | {"csrf": self.csrf}).encode()
        kind = {"Content-Type": "application/x-www-form-urlencoded"}
        return self._ask("POST", path, body, kind | (headers or {}))

    def _ask(self, method, path, body, headers):
        cookies = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        reply = self._fleet.ask(method, path, None, body, {"Cookie": cookies} | headers)
        for line in reply.headers.get_all("Set-Cookie", ()):
            name, _, value = line.partition(";")[0].partition("=")
            self.cookies[name] = value
        return reply
