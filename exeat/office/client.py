"""The blocking HTTP client that commands talk to a broker with."""

import http.client
import json
import ssl
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.parse import quote, urlencode, urlsplit

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from exeat.service.errors import Unauthenticated, Unavailable, from_wire
from policies.config import Url
from policies.errors import ExeatError

TIMEOUT = 30
MAX_REPLY = 256 * 2**20

type Query = Mapping[str, object]


class BrokerClient:
    """Raises what the broker raised, or `Unavailable`. Several threads may share one."""

    def __init__(
        self, url: str, token: str | Callable[[], str] = "", ca_file: Path | None = None
    ) -> None:
        self.url, self.ca_file = checked_url(url), ca_file
        self._token = token
        self._opener = opener_for(self.url, ca_file)

    def get[T](self, path: str, reply: type[T], query: Query | None = None) -> T:
        return self.call("GET", path, reply, query=query)

    def post[T](self, path: str, reply: type[T], body: object = None) -> T:
        return self.call("POST", path, reply, body=body)

    def call[T](
        self,
        method: str,
        path: str,
        reply: type[T],
        *,
        body: object = None,
        query: Query | None = None,
        timeout: float = TIMEOUT,
    ) -> T:
        """`reply` is `bytes`, or any type that pydantic reads; `object` takes a 204 too."""
        with self.stream(method, path, body=body, query=query, timeout=timeout) as answer:
            data = answer.read(MAX_REPLY + 1)
            if len(data) > MAX_REPLY:
                raise ExeatError(f"{self.url} sent more than {MAX_REPLY:,} bytes", "ask for less")
            if answer.length:  # `read` with a size says nothing of a reply that was cut short
                raise http.client.IncompleteRead(b"", answer.length)
        if reply is bytes:
            return data  # type: ignore[return-value]
        try:
            return TypeAdapter(reply).validate_json(data or b"null")
        except ValidationError:
            reason = f"the answer from {self.url} is not one that this exeat reads"
            raise ExeatError(reason, "check the URL, or upgrade exeat") from None

    @contextmanager
    def stream(
        self,
        method: str,
        path: str,
        *,
        body: object = None,
        query: Query | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Iterator[http.client.HTTPResponse]:
        """A good reply, to read by lines or pieces. `timeout` is for each silence."""
        request = self._request(method, path, body, query or {})
        with self._reaching():
            answer = self._opener.open(request, timeout=timeout)
        with answer:
            if not 200 <= answer.status < 300:
                with self._reaching():
                    error = from_wire(answer.status, _json(answer.read(2**16)))
                if isinstance(error, Unauthenticated):
                    hint = f"run `exeat login --broker {self.url}`, or set EXEAT_TOKEN"
                    raise Unauthenticated(error.reason, hint)
                raise error
            # Not every OSError: the caller's own files and pipes fail in here too.
            with self._reaching(TimeoutError, ConnectionResetError, ssl.SSLError):
                yield answer

    def _request(
        self, method: str, path: str, body: object, query: Query
    ) -> urllib.request.Request:
        given = {name: value for name, value in query.items() if value is not None}
        target = (
            self.url
            + path
            + (f"?{urlencode(given, doseq=True, errors='replace')}" if given else "")
        )
        request = urllib.request.Request(target, method=method, headers={"User-Agent": "exeat"})
        if token := (self._token() if callable(self._token) else self._token).strip():
            if not (token.isascii() and token.isprintable()):
                raise ExeatError("the token holds characters that no token has", "copy it again")
            request.add_header("Authorization", f"Bearer {token}")
        if body is not None:
            raw = isinstance(body, bytes)
            request.data = body if isinstance(body, bytes) else _encoded(body)
            request.add_header("Content-Type", f"application/{'octet-stream' if raw else 'json'}")
        return request

    @contextmanager
    def _reaching(self, *kinds: type[OSError]) -> Iterator[None]:
        caught: tuple[type[Exception], ...] = (*(kinds or [OSError]), http.client.HTTPException)
        try:
            yield
        except caught as error:
            cause = error.reason if isinstance(error, URLError) else error
            untrusted = isinstance(cause, ssl.SSLCertVerificationError)
            hint = "give its CA with --broker-ca or broker.ca_file" if untrusted else ""
            raise Unavailable(f"can't reach the broker at {self.url}: {cause}", hint) from None


def segment(text: str) -> str:
    """`text` as one part of a path."""
    return quote(text, safe="", errors="replace")


def checked_url(url: str) -> str:
    try:
        return TypeAdapter[str](Url).validate_python(url).rstrip("/")
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ExeatError(f"{url[:200]!r} will not do as an address", why) from None


def opener_for(
    url: str, ca_file: Path | None, *, direct: bool = False
) -> urllib.request.OpenerDirector:
    """It follows no redirect, which would carry a token off."""
    try:
        tls = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ExeatError(f"can't read certificates from {ca_file}: {error.strerror}") from None
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=tls))
    parts = urlsplit(url)
    direct |= parts.scheme != "https" or parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not direct:
        opener.add_handler(urllib.request.ProxyHandler())
    return opener


def _encoded(body: object) -> bytes:
    try:
        return to_json(body, by_alias=True)
    except ValueError:
        raise ExeatError("an argument is not valid UTF-8") from None


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
