"""A real Vault dev server on loopback.

with VaultServer(tmp_path) as vault:
    vault.put("secret/agents/github", token="ghp_...")  # again, to rotate
    run(env=vault.environ)
"""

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
        name = secrets.token_hex(4)
        policy = json.dumps({"path": {path: {"capabilities": ["read"]} for path in api_paths}})
        self.call("PUT", f"sys/policies/acl/{name}", {"policy": policy})
        body = {"policies": [name], "no_default_policy": True}
        return self.call("POST", "auth/token/create", body)["auth"]["client_token"]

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
