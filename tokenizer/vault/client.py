"""The one login that a process shares, kept alive for as long as the process runs."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from policies.errors import Refusal
from tokenizer.secret import unavailable
from tokenizer.vault.methods import given_token, login_request
from tokenizer.vault.settings import login_method
from tokenizer.vault.transport import Json, Rejected, Transport, member

CHECK = 0.5  # seconds between looks at the clock; a timer would not count a laptop's sleep
RETRY = 5  # seconds before a failed renewal or a rejected login is tried again
MAX_CALLS = 4  # in one read: a login, the mount, the secret, and one to spare

_shared: dict[frozenset[tuple[str, str]], "Vault"] = {}
_sharing = threading.Lock()


def connect(environ: Mapping[str, str]) -> "Vault":
    """The same client for the same settings. No call is made yet."""
    settings = {k: v for k, v in environ.items() if k.startswith("VAULT_") or k == "HOME"}
    with _sharing:
        if (key := frozenset(settings.items())) not in _shared:
            _shared[key] = Vault(settings)
        return _shared[key]


class Vault:
    """Blocks, and is safe on several threads at once."""

    def __init__(self, environ: Mapping[str, str], clock: Callable[[], float] = time.time) -> None:
        self.transport = Transport(environ)
        self.timeout = self.transport.patience * MAX_CALLS + 1.0
        self._environ = environ
        self._clock = clock
        self._logs_in = login_method(environ) != "token"
        self._lock = threading.Lock()
        self._token = ""
        self._ttl = 0.0  # as first granted
        self._renew_at = self._expires_at = math.inf
        self._doubted_at = -math.inf
        self._rejected: tuple[float, Json, Refusal] | None = None
        self._keeper: threading.Thread | None = None
        self._closed = threading.Event()

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        return self.call_as(method, path, body)[0]

    def call_as(self, method: str, path: str, body: Json | None = None) -> tuple[Json, str]:
        """The reply, and the token that got it."""
        token = self.token()
        try:
            return self.transport.call(method, path, token, body), token
        except Rejected as rejected:
            if rejected.status != 403 or not self._replace_if_dead(token):
                raise
        token = self.token()
        return self.transport.call(method, path, token, body), token

    def token(self) -> str:
        if not self._logs_in:
            token = given_token(self._environ)
            # One in a file is left to the Agent or the person who put it there.
            if not self._keeper and self._environ.get("VAULT_TOKEN"):
                with self._lock:
                    self._token, self._renew_at = token, self._clock()
                    self._keep()
            return token
        if not self._is_live():
            with self._lock:
                if not self._is_live():
                    self._log_in()
        return self._token

    def close(self) -> None:
        """Stop renewing."""
        self._closed.set()

    def _is_live(self) -> bool:
        return bool(self._token) and self._clock() < self._expires_at

    def _replace_if_dead(self, token: str) -> bool:
        """Vault answers 403 both for a revoked token and for a forbidden path."""
        if not self._logs_in:
            return False
        with self._lock:
            if token != self._token:
                return True
            if self._clock() < self._doubted_at + RETRY:
                return False
            self._doubted_at = self._clock()
            with suppress(Rejected):
                self.transport.call("GET", "auth/token/lookup-self", token)
                return False
            self._log_in()
            return True

    def _log_in(self) -> None:
        path, body = login_request(self._environ)
        now = self._clock()
        # Vault locks a role out after a few bad logins, so requests must not each cause one.
        if self._rejected and now < self._rejected[0] and body == self._rejected[1]:
            raise self._rejected[2].with_traceback(None)
        try:
            auth = member(self.transport.call("POST", path, "", body), "auth")
        except Rejected as rejected:
            refusal = unavailable(
                f"Vault refused the {login_method(self._environ)} login ({rejected.status})",
                "check its credential, VAULT_ROLE, VAULT_AUTH_MOUNT and VAULT_NAMESPACE",
            )
            self._rejected = now + RETRY, body, refusal
            raise refusal from None
        self._token, self._ttl = auth["client_token"], auth["lease_duration"] or math.inf
        self._schedule(now, self._ttl)
        self._keep()

    def _schedule(self, now: float, ttl: float) -> None:
        self._renew_at, self._expires_at = now + ttl / 2, now + ttl

    def _keep(self) -> None:
        if not self._keeper:
            self._keeper = threading.Thread(target=self._run, name="exeat-vault", daemon=True)
            self._keeper.start()

    def _run(self) -> None:
        """Even while no secret is read, since Vault ends a token's leases along with it."""
        while not self._closed.wait(CHECK):
            with self._lock:
                if self._clock() >= self._renew_at:
                    try:
                        self._renew()
                    except Refusal:  # the next call that needs the token reports it
                        self._renew_at = self._clock() + min(RETRY, (self._ttl or RETRY) / 8)

    def _renew(self) -> None:
        now = self._clock()
        try:
            reply = self.transport.call("POST", "auth/token/renew-self", self._token, {})
            ttl = member(reply, "auth")["lease_duration"]
        except Rejected:
            ttl = 0
        if self._logs_in and ttl < self._ttl:  # it has reached its maximum, or can't be renewed
            self._log_in()
        else:
            self._schedule(now, ttl or math.inf)
