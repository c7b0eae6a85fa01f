"""A relay's gateway credential: fetched, replaced at half its life, and given back."""

import asyncio
import http.client
import json
import socket
import ssl
import time
from contextlib import closing, suppress

from pydantic import BaseModel

from exeat.config.gateway import endpoint_of
from exeat.kubernetes import layout, terms
from exeat.kubernetes.layout import Json
from exeat.kubernetes.terms import PodAuthority, PodCredential
from exeat.service.errors import Unavailable, from_wire
from exeat.terminal import note
from policies.errors import ExeatError

TIMEOUT = 25
DEPARTURE_TIMEOUT = 3
CHECK_SECONDS = 1


class Passes:
    def __init__(self, url: str, address: str, tls: ssl.SSLContext) -> None:
        self.password: str | None = None
        self._endpoint = endpoint_of(url)
        self._address = address
        self._tls = tls
        self._live: dict[str, float] = {}  # an earlier one still carries its open connections
        self._due = 0.0

    async def authority(self) -> bytes:
        return (await self._ask(terms.AUTHORITY_PATH, {}, PodAuthority)).ca_pem.encode()

    async def fetch(self, order: Json) -> None:
        issued, now = await self._ask(terms.CREDENTIAL_PATH, order, PodCredential), time.time()
        self._live = {password: end for password, end in self._live.items() if end > now}
        self._live[issued.password] = now + issued.seconds
        if self.password is None:
            note(f"serving {order['agent']}")
        self.password, self._due = issued.password, now + issued.seconds / 2

    async def keep_fresh(self, order: Json) -> None:
        said = ""
        while True:
            try:
                if time.time() >= self._due:
                    await self.fetch(order)
                    said = ""
            except ExeatError as error:
                if said != (said := str(error)):
                    note(f"can't get a credential, and will keep trying: {error}")
            await asyncio.sleep(CHECK_SECONDS)

    async def give_back(self) -> None:
        for password in self._live:
            with suppress(ExeatError):  # it then lapses by itself
                body = {"password": password}
                await asyncio.to_thread(self._post, terms.DEPARTURE_PATH, body, DEPARTURE_TIMEOUT)

    async def _ask[T: BaseModel](self, path: str, body: Json, reply: type[T]) -> T:
        return reply.model_validate(await asyncio.to_thread(self._post, path, body, TIMEOUT))

    def _post(self, path: str, body: Json, timeout: float) -> object:
        host, port = self._endpoint
        try:
            token = layout.TOKEN_FILE.read_text().strip()  # the kubelet replaces it
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            with closing(http.client.HTTPConnection(host, port)) as connection:
                connection.sock = socket.create_connection((self._address, port), timeout)
                connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=host)
                connection.request("POST", path, json.dumps(body), headers)
                reply = connection.getresponse()
                answer = json.loads(reply.read() or b"null")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unavailable(f"can't reach the gateway at {self._address}: {error}") from None
        if reply.status >= 300:
            raise from_wire(reply.status, answer)
        return answer
