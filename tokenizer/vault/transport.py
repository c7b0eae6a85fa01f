"""One call to Vault's HTTP API. An agent reads these refusals, so they quote nothing of Vault's."""

import re
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from policies.errors import Code, Refusal
from policies.units import parse_duration
from tokenizer.secret import unavailable

if TYPE_CHECKING:
    from hvac.adapters import RawAdapter
    from requests import Response

DEFAULT_TIMEOUT = 4  # seconds for each call, unless VAULT_CLIENT_TIMEOUT is set

type Json = dict[str, Any]


class Rejected(Refusal):
    """Vault is well, and said no."""

    def __init__(self, status: int, reason: str, hint: str) -> None:
        super().__init__(Code.SECRET_UNAVAILABLE, reason, hint)
        self.status = status


class Transport:
    """Safe on several threads at once."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._setting = environ.get
        self.address = environ.get("VAULT_AGENT_ADDR") or environ.get("VAULT_ADDR") or ""
        self.namespace = environ.get("VAULT_NAMESPACE") or ""
        if not re.match(r"https?://[^/\s]", self.address):
            problem = "is not an http or https URL" if self.address else "is not set"
            hint = "export VAULT_ADDR=https://vault.example.com:8200"
            raise unavailable(f"VAULT_ADDR {problem}", hint)
        try:
            self.patience = parse_duration(environ.get("VAULT_CLIENT_TIMEOUT") or DEFAULT_TIMEOUT)
        except ValueError:
            raise unavailable("VAULT_CLIENT_TIMEOUT is not a duration, like 10s") from None
        self._adapter: RawAdapter | None = None

    def call(self, method: str, path: str, token: str, body: Json | None = None) -> Json:
        import requests

        adapter = self._adapter = self._adapter or self._connect()
        headers = {"X-Vault-Token": token} if token else {}
        try:
            reply = adapter.request(method, f"/v1/{path}", headers, False, json=body)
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
        if reply.status_code not in (200, 202, 204):
            raise _refusal(reply.status_code, reply.content, bool(token))
        try:
            return dict(reply.json()) if reply.content else {}
        except (ValueError, TypeError):
            raise not_vault() from None

    def too_slow(self) -> Refusal:
        reason = f"Vault did not answer in {self.patience} s"
        return Refusal(Code.VAULT_TIMEOUT, reason, "try again shortly")

    def _connect(self) -> "RawAdapter":
        """hvac's Client reads some variables from the process and ignores others; this does not."""
        import requests
        from hvac.adapters import RawAdapter

        setting = self._setting
        session = requests.Session()
        session.trust_env = False  # no .netrc, and no proxy that was meant for other traffic
        roots = setting("VAULT_CACERT") or setting("VAULT_CAPATH")
        session.verify = roots or ssl.get_default_verify_paths().cafile or True
        if certificate := setting("VAULT_CLIENT_CERT"):
            session.cert = certificate, setting("VAULT_CLIENT_KEY") or certificate
        if proxy := setting("VAULT_PROXY_ADDR") or setting("VAULT_HTTP_PROXY"):
            session.proxies = {"http": proxy, "https": proxy}
        if self.address.startswith("https:"):
            session.hooks["response"].append(_stay_on_tls)
        transport = requests.adapters.HTTPAdapter(pool_maxsize=64)
        if server_name := setting("VAULT_TLS_SERVER_NAME"):
            transport.poolmanager.connection_pool_kw["server_hostname"] = server_name
        session.mount("https://", transport)
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=64))
        namespace = self.namespace or None
        return RawAdapter(self.address, session=session, namespace=namespace, timeout=self.patience)


def _stay_on_tls(reply: "Response", **_: object) -> None:
    """A standby sends its clients to the active node, and the token and any login go along."""
    if (
        reply.is_redirect
        and urlsplit(urljoin(reply.url, reply.headers["Location"])).scheme != "https"
    ):
        raise unavailable("Vault redirected to plain HTTP", "give its api_addr an https URL")


def member(reply: Json, name: str) -> Json:
    """The `data` or `auth` of a reply."""
    if not isinstance(found := reply.get(name), dict):
        raise not_vault()
    return found


def not_vault() -> Refusal:
    return unavailable("the reply is not Vault's", "check VAULT_ADDR")


def _refusal(status: int, body: bytes, has_token: bool) -> Refusal:
    if status == 503 and b"sealed" in body:
        return Refusal(Code.VAULT_SEALED, "Vault is sealed", "an operator must unseal it")
    if status >= 500 or status in (412, 429):  # 412: a replica has not caught up
        return Refusal(Code.VAULT_UNREACHABLE, f"Vault answered {status}", "try again shortly")
    if status == 404:
        hint = "write it as vault kv get takes it, with no /data/"
        return Rejected(status, "Vault has no secret at its path", hint)
    if not has_token:
        hint = "set VAULT_TOKEN or VAULT_AUTH_METHOD, or run vault login"
        return Rejected(status, "there is no Vault token", hint)
    if status == 403:
        hint = "check the mount's name, and that the token is live and may use the path"
        return Rejected(status, "Vault denied permission (403)", hint)
    hint = "check the path, VAULT_ADDR and VAULT_NAMESPACE"
    return Rejected(status, f"Vault answered {status}", hint)
