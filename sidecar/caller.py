"""Who is at the gate: a sandbox, its present standing, and the way by which a connection came."""

import base64
import binascii
import hmac
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote_to_bytes

from broker.chains import Chain
from broker.interface import Allowance, Context, Recorder
from policies.errors import Code, Refusal
from policies.grants import AllowRule
from policies.hosts import Endpoint
from policies.policy import Judge
from tokenizer.placeholders import Placeholders

if TYPE_CHECKING:
    from sidecar.gate.exchange import Exchange
    from sidecar.gate.messages import Headers

MAX_TALLIES = 100


@dataclass(frozen=True, slots=True)
class Standing:
    """All that follows from one chain under one policy. A reload or renewal replaces it whole."""

    chain: Chain
    context: Context
    judge: Judge
    allowance: Allowance
    recorder: Recorder

    def rules_for(self, target: Endpoint) -> list[AllowRule]:
        """Each link's allow rules for this host and port."""
        return [
            rule
            for link in self.chain.links
            for rule in link.grant.allow
            if rule.applies_to(target)
        ]


@dataclass(slots=True)
class Tally:
    """Refusals with one code, method and destination. The text is that of the first."""

    code: Code
    method: str
    destination: str  # host:port, or empty when the request named none
    path: str
    reason: str
    hint: str
    count: int = 0


class Caller:
    """One sandbox. It has a standing from the time that a sidecar attaches it."""

    standing: Standing

    def __init__(
        self, sandbox: str, chain: Chain, placeholders: Placeholders, launched_by: str, runtime: str
    ) -> None:
        self.sandbox = sandbox
        self.chain = chain
        self.placeholders = placeholders
        self.launched_by = launched_by
        self.runtime = runtime
        self.exchanges: set[Exchange] = set()
        self.refused = 0  # all refusals, including those that found `refusals` full
        self._tallies: dict[tuple[Code, str, str], Tally] = {}

    @property
    def refusals(self) -> list[Tally]:
        return list(self._tallies.values())

    def tally(self, refusal: Refusal, method: str, destination: str, path: str) -> None:
        self.refused += 1
        key = (refusal.code, method, destination)
        if key not in self._tallies and len(self._tallies) < MAX_TALLIES:
            self._tallies[key] = Tally(*key, path, refusal.reason, refusal.hint)
        if key in self._tallies:
            self._tallies[key].count += 1


@dataclass(frozen=True, slots=True)
class Entry:
    """What the edge has learnt of a connection by the time that an engine gets it."""

    caller: Caller
    credential: bytes | None = None  # still to be shown, by each request
    target: Endpoint | None = None  # None: each request names its own, by a full URL
    tls: bool = False
    server_name: str | None = None
    tunnel: Literal["tcp", "tls"] | None = None

    def named_by(self, headers: "Headers") -> "Entry":
        """The entry of the caller that the request's proxy credential names."""
        return self

    def identify(self, headers: "Headers") -> None:
        """Phase 1. The listener names the caller, but a shared one wants proof."""
        if self.credential is None:
            return
        for name, value in headers:
            if name.lower() == b"proxy-authorization" and self.accepts(_password(value)):
                return
        raise Refusal(
            Code.PROXY_AUTH_REQUIRED,
            "the proxy credential is missing or wrong",
            "use the proxy URL from HTTPS_PROXY, with its user and password",
        )

    def accepts(self, password: bytes) -> bool:
        return self.credential is None or hmac.compare_digest(password, self.credential)


def _password(authorization: bytes) -> bytes:
    scheme, _, value = authorization.strip().partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else b""
    try:
        return unquote_to_bytes(base64.b64decode(value).partition(b":")[2])
    except binascii.Error:
        return b""
