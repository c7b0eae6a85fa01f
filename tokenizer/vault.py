"""One field of a secret in Vault's key-value engine, version 1 or 2."""

import re
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from policies.errors import Code, Refusal
from policies.units import parse_duration
from tokenizer.config import vault_token_file
from tokenizer.secret import unavailable

if TYPE_CHECKING:
    from hvac.adapters import RawAdapter

DEFAULT_TIMEOUT = 4  # seconds for each call, unless VAULT_CLIENT_TIMEOUT is set


class VaultSource:
    """`path` is written as `vault kv get` takes it."""

    def __init__(self, path: str, field: str, environ: Mapping[str, str]) -> None:
        self._path = path
        self._field = field
        self._environ = environ
        self._adapter: RawAdapter | None = None
        self._location: tuple[str, bool] | None = None
        try:
            self._patience = parse_duration(environ.get("VAULT_CLIENT_TIMEOUT") or DEFAULT_TIMEOUT)
        except ValueError:
            raise unavailable("VAULT_CLIENT_TIMEOUT is not a duration, like 10s") from None
        self.timeout = self._patience * 2 + 1.0  # a first read imports hvac and makes two calls

    def read(self) -> tuple[bytes, str]:
        api_path, versioned = self._location or self._locate()
        self._location = None  # after a failure, look again: the mount may have been upgraded
        fields, version = self._get(api_path), ""
        if versioned:
            fields, version = fields["data"], str(fields["metadata"]["version"])
        if self._field not in fields:
            raise unavailable("Vault's secret has no such field", "vault kv get lists its fields")
        if not isinstance(value := fields[self._field], str):
            raise unavailable("the field in Vault is not a string")
        self._location = api_path, versioned
        return value.encode(), version

    def too_slow(self) -> Refusal:
        return Refusal(
            Code.VAULT_TIMEOUT, f"Vault did not answer in {self._patience} s", "try again shortly"
        )

    def _locate(self) -> tuple[str, bool]:
        """Ask as the vault command does. Any token with a right below the mount is answered."""
        mount = self._get(f"sys/internal/ui/mounts/{self._path}")
        # Each read of a dynamic engine would mint a credential that nothing revokes.
        if mount["type"] not in ("kv", "generic"):
            raise unavailable("its path is not in one of Vault's key-value engines")
        if (mount.get("options") or {}).get("version") != "2":
            return self._path, False
        namespace, prefix, rest = f"/{self._path}".partition(f"/{mount['path']}")
        if not rest:
            raise unavailable("its path names a mount in Vault, and no secret below it")
        return f"{namespace}{prefix}data/{rest}".lstrip("/"), True

    def _get(self, api_path: str) -> Any:
        import requests

        adapter = self._adapter = self._adapter or self._connect()
        adapter.token = self._token()
        try:
            reply = adapter.get(f"/v1/{api_path}", raise_exception=False)
        except requests.Timeout:
            raise self.too_slow() from None
        except requests.exceptions.SSLError:
            raise unavailable(
                "the TLS handshake with Vault failed", "set VAULT_CACERT to Vault's CA"
            ) from None
        except requests.RequestException:
            raise Refusal(
                Code.VAULT_UNREACHABLE, "Vault can't be reached", "check Vault and VAULT_ADDR"
            ) from None
        except OSError:
            raise unavailable(
                "a file for Vault's TLS is missing",
                "check VAULT_CACERT, VAULT_CAPATH, VAULT_CLIENT_CERT and VAULT_CLIENT_KEY",
            ) from None
        if reply.status_code != 200:
            raise _refusal(reply.status_code, reply.content, bool(adapter.token))
        try:
            return reply.json()["data"]
        except (ValueError, LookupError, TypeError):
            raise unavailable("the reply is not Vault's", "check VAULT_ADDR") from None

    def _token(self) -> str:
        """Read each time, so that a new `vault login` needs no restart. An Agent needs none."""
        token = self._environ.get("VAULT_TOKEN", "")
        try:
            token = (token or vault_token_file(self._environ).read_text("latin-1")).strip()
        except OSError:
            return ""
        if not re.fullmatch(r"[!-~]*", token):
            raise unavailable("the Vault token holds a space or a character outside ASCII")
        return token

    def _connect(self) -> "RawAdapter":
        """hvac's Client reads some variables from the process and ignores others; this does not."""
        import requests
        from hvac.adapters import RawAdapter

        setting = self._environ.get
        address = setting("VAULT_AGENT_ADDR") or setting("VAULT_ADDR") or ""
        if not re.match(r"https?://[^/\s]", address):
            raise unavailable(
                "VAULT_ADDR is not an http or https URL" if address else "VAULT_ADDR is not set",
                "export VAULT_ADDR=https://vault.example.com:8200",
            )
        session = requests.Session()
        session.trust_env = False  # no .netrc, and no proxy that was meant for other traffic
        roots = setting("VAULT_CACERT") or setting("VAULT_CAPATH")
        session.verify = roots or ssl.get_default_verify_paths().cafile or True
        if certificate := setting("VAULT_CLIENT_CERT"):
            session.cert = certificate, setting("VAULT_CLIENT_KEY") or certificate
        if proxy := setting("VAULT_PROXY_ADDR") or setting("VAULT_HTTP_PROXY"):
            session.proxies = {"http": proxy, "https": proxy}
        if server_name := setting("VAULT_TLS_SERVER_NAME"):
            transport = requests.adapters.HTTPAdapter()
            transport.poolmanager.connection_pool_kw["server_hostname"] = server_name
            session.mount("https://", transport)
        namespace = setting("VAULT_NAMESPACE")
        return RawAdapter(address, session=session, namespace=namespace, timeout=self._patience)


def _refusal(status: int, body: bytes, has_token: bool) -> Refusal:
    if status == 503 and b"sealed" in body:
        return Refusal(Code.VAULT_SEALED, "Vault is sealed", "an operator must unseal it")
    if status >= 500 or status in (412, 429):  # 412: a replica has not caught up
        return Refusal(Code.VAULT_UNREACHABLE, f"Vault answered {status}", "try again shortly")
    if status == 404:
        return unavailable(
            "Vault has no secret at its path", "write it as vault kv get takes it, with no /data/"
        )
    if not has_token:
        return unavailable("there is no Vault token", "set VAULT_TOKEN, or run vault login")
    if status == 403:
        return unavailable(
            "Vault denied permission (403)",
            "check the mount's name, and that the token is live and may read the path",
        )
    return unavailable(f"Vault answered {status}", "check VAULT_ADDR and VAULT_NAMESPACE")
