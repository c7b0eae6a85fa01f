"""Logging in to a PostgreSQL server by SCRAM (RFC 5802), and in no weaker way."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable

from scramp import ScramClient, ScramException

from policies.errors import Code, Refusal
from sidecar.engines import postgres_wire as wire
from tokenizer.secret import Secret

MAX_MESSAGES = 128  # from the server, in each step of the login

_BOUND, _UNBOUND = "SCRAM-SHA-256-PLUS", "SCRAM-SHA-256"
_WEAKER = {wire.OK: "no password", wire.CLEARTEXT: "a cleartext password", wire.MD5: "MD5"}


class Login:
    """Follows the startup packet. `receive` gives the next message's type and body."""

    def __init__(
        self, send: Callable[[bytes], None], receive: Callable[[], Awaitable[tuple[bytes, bytes]]]
    ) -> None:
        self.notices: list[bytes] = []  # which are for the client
        self._send = send
        self._receive = receive

    async def prove(self, password: Secret, tls: ssl.SSLObject) -> None:
        """Returns once the server has accepted the password, and has shown that it knows it too."""
        offered = (await self._expect(wire.SASL)).decode("latin-1").split("\0")
        try:
            scram = _client(offered, password, tls)
            first = scram.get_client_first().encode()
            name = scram.mechanism_name.encode()
            self._send(wire.message(b"p", name + b"\0" + len(first).to_bytes(4) + first))
            scram.set_server_first((await self._expect(wire.SASL_CONTINUE)).decode())
            final = await asyncio.to_thread(scram.get_client_final)  # the server sets its cost
            self._send(wire.message(b"p", final.encode()))
            scram.set_server_final((await self._expect(wire.SASL_FINAL)).decode())
        except (ScramException, ValueError):  # whose text may quote the password
            raise _failed("the SCRAM exchange with the server failed") from None
        await self._expect(wire.OK)

    async def _expect(self, wanted: bytes) -> bytes:
        for _ in range(MAX_MESSAGES):
            kind, body = await self._receive()
            if kind == b"E":
                # Its text names the real user, so only the SQLSTATE is passed on.
                state = wire.error_field(body, b"C")[:5].decode("latin-1")
                raise _failed(
                    f"the server refused the sidecar's login, with SQLSTATE {state!a}",
                    "the operator should check the secret, pg_hba.conf and the server's log",
                )
            if kind == b"R" and body[:4] == wanted:
                return body[4:]
            if kind == b"R":
                raise _not_scram(_WEAKER.get(body[:4], "another kind of login"))
            if kind not in (b"N", b"v"):  # a notice, or options that the server does not know
                break
            self.notices.append(wire.message(kind, body))
        raise Refusal(Code.UPSTREAM_PROTOCOL, "the upstream does not speak PostgreSQL")


def _client(offered: list[str], password: Secret, tls: ssl.SSLObject) -> ScramClient:
    text = password.reveal().decode()
    user = "exeat"  # PostgreSQL goes by the startup packet's
    if _BOUND in offered:
        return ScramClient([_BOUND], user, text, ("tls-server-end-point", tls))
    if _UNBOUND in offered:
        return ScramClient([_UNBOUND], user, text)
    raise _not_scram("another SASL mechanism")


def _not_scram(what: str) -> Refusal:
    return _failed(
        f"the server asks for {what}, and the sidecar logs in only by SCRAM",
        "the operator should choose scram-sha-256 in pg_hba.conf",
    )


def _failed(reason: str, hint: str = "") -> Refusal:
    return Refusal(Code.UPSTREAM_LOGIN_FAILED, reason, hint)
