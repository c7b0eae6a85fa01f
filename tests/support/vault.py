"""A real Vault dev server on loopback.

with VaultServer(tmp_path) as vault:
    vault.put("secret/agents/github", token="ghp_...")  # again, to rotate
    run(env=vault.environ)
"""

import base64
import contextlib
import json
import re
import secrets
import signal
import ssl
import subprocess
import urllib.request
from pathlib import Path
from urllib.parse import quote

from tests.support.programs import free_port, program, wait_until
from tests.support.upstream import Upstream, reply


class VaultServer:
    """`secret/` is a KV version 2 mount. With `tls`, the server has a private CA."""

    def __init__(self, folder, *, tls=False):
        self.folder = Path(folder)
        self.tls = tls
        self.port = free_port()
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.token = f"root-{secrets.token_hex(12)}"
        self.ca_file = self.folder / "vault-ca.pem"
        self._process = None
        self._versions = {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def environ(self):
        ca = {"VAULT_CACERT": str(self.ca_file)} if self.tls else {}
        return {"VAULT_ADDR": self.address, "VAULT_TOKEN": self.token, **ca}

    def start(self):
        """After `stop`, it comes back empty, with the same address and root token."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.folder / "vault.log"
        mode = ["-dev-tls", f"-dev-tls-cert-dir={self.folder}"] if self.tls else ["-dev"]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [
                    *(program("vault"), "server", *mode, "-dev-no-store-token"),
                    f"-dev-listen-address=127.0.0.1:{self.port}",
                    f"-dev-root-token-id={self.token}",
                ],
                env={"HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def unseal_key():
            assert self._process.poll() is None, log.read_text()
            return re.search(r"Unseal Key: (\S+)\n", log.read_text())

        try:
            self._unseal_key = wait_until(unseal_key, "Vault to start")[1]
            self._await_mount("secret", 2)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def put(self, path, **fields):
        """Write, or rotate, a secret at a path as `vault kv put` takes it."""
        mount = next(mount for mount in self._versions if path.startswith(f"{mount}/"))
        if self._versions[mount] == 1:
            self.call("POST", path, fields)
        else:
            self.call("POST", f"{mount}/data{path.removeprefix(mount)}", {"data": fields})

    def mount(self, path, version):
        self.call("POST", f"sys/mounts/{path}", {"type": "kv", "options": {"version": version}})
        self._await_mount(path, version)

    def token_for(self, *api_paths):
        """A token that can read these paths and nothing else."""
        name = self.policy(dict.fromkeys(api_paths, "read"))
        body = {"policies": [name], "no_default_policy": True}
        return self.call("POST", "auth/token/create", body)["auth"]["client_token"]

    def policy(self, rights):
        """The name of a new policy, from `{api_path: "read update"}`."""
        name = secrets.token_hex(4)
        paths = {path: {"capabilities": words.split()} for path, words in rights.items()}
        self.call("PUT", f"sys/policies/acl/{name}", {"policy": json.dumps({"path": paths})})
        return name

    def approle(self, policy, **role):
        """The variables that log in to a new AppRole, on a mount of its own."""
        mount = f"approle-{secrets.token_hex(4)}"
        self.call("POST", f"sys/auth/{mount}", {"type": "approle"})
        path = f"auth/{mount}/role/exeat"
        self.call("POST", path, {"token_policies": [policy], **role})
        return {
            "VAULT_ADDR": self.address,
            "VAULT_AUTH_METHOD": "approle",
            "VAULT_AUTH_MOUNT": mount,
            "VAULT_ROLE_ID": self.call("GET", f"{path}/role-id")["data"]["role_id"],
            "VAULT_SECRET_ID": self.call("POST", f"{path}/secret-id", {})["data"]["secret_id"],
        }

    def seal(self):
        self.call("PUT", "sys/seal")

    def unseal(self):
        self.call("PUT", "sys/unseal", {"key": self._unseal_key})
        self._await_mount("secret", 2)

    @contextlib.contextmanager
    def frozen(self):
        """Connections are accepted and never answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def call(self, method, path, body=None):
        request = urllib.request.Request(
            f"{self.address}/v1/{quote(path)}",
            None if body is None else json.dumps(body).encode(),
            {"X-Vault-Token": self.token},
            method=method,
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.tls:
            context.load_verify_locations(self.ca_file)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with opener.open(request, timeout=10) as reply:
            return json.loads(reply.read() or "null")

    def _await_mount(self, path, version):
        """A new version 2 mount refuses requests for a moment."""

        def ready():
            with contextlib.suppress(OSError):
                return self.call("GET", f"{path}/config")

        if version == 2:
            wait_until(ready, f"the {path} mount")
        self._versions[path] = version


class Accounts(Upstream):
    """A service in which Vault makes and deletes users: its real RabbitMQ engine calls this.

    `path` is the dynamic secret, and `users` has the password of each user that exists now.
    """

    def __init__(self, vault, ttl=60, max_ttl=600):
        super().__init__()
        self.answer = self._manage
        self.users, self.ever = {}, {}
        mount = f"queue-{secrets.token_hex(4)}"
        self.path = f"{mount}/creds/agent"
        self.rights = {self.path: "read", f"sys/leases/revoke/{self.path}/*": "update"}
        connection = {"connection_uri": f"http://127.0.0.1:{self.port}", "verify_connection": False}
        login = {"username": "admin", "password": "admin"}
        vault.call("POST", f"sys/mounts/{mount}", {"type": "rabbitmq"})
        vault.call("POST", f"{mount}/config/connection", connection | login)
        vault.call("POST", f"{mount}/config/lease", {"ttl": ttl, "max_ttl": max_ttl})
        vault.call("POST", f"{mount}/roles/agent", {"tags": "management"})

    def accepts(self, request):
        login = base64.b64decode(request["Authorization"].removeprefix("Basic ")).decode()
        return tuple(login.split(":")) in list(self.users.items())

    def _manage(self, request, _):
        user = request.target.rpartition("/")[2]
        if request.method == "PUT":
            self.users[user] = self.ever[user] = json.loads(request.body)["password"]
        else:
            self.users.pop(user, None)
        return reply(status=204)
