"""Posting one batch to a collector, and what its answer means."""

import asyncio
import gzip
import ssl
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import orjson

from exeat import __version__
from exeat.outlets import otlp
from exeat.outlets.config import Collector, Format
from exeat.outlets.events import Event
from exeat.outlets.ocsf import to_ocsf
from exeat.terminal import printable
from policies.disk import authorization
from policies.errors import ExeatError

MAX_BATCH = 2**20  # bytes before compression. A larger record goes alone
MAX_REPLY = 2**16
MAX_RETRY_AFTER = 3600

_BUSY = (429, 502, 503, 504)  # OTLP's retryable codes
_BAD_DATA = (400, 413, 422)


class Parcel(NamedTuple):
    event: Event
    data: bytes


class Receipt(NamedTuple):
    rejected: int = 0
    whole: bool = False  # it took none. Otherwise it did not say which
    reason: str = ""


class Undelivered(ExeatError):
    """It says nothing against the records. What is not `passing` needs somebody to mend it."""

    def __init__(self, reason: str, *, passing: bool = False, after: float = 0) -> None:
        super().__init__(reason)
        self.passing, self.after = passing, after


def packed(events: Iterable[Event], collector: Collector) -> list[list[Parcel]]:
    batches: list[list[Parcel]] = []
    size = 0
    for event in events:
        data = _encoded(event, collector.format)
        size += len(data) + 1
        if not batches or size > MAX_BATCH or len(batches[-1]) == collector.batch:
            batches.append([])
            size = len(data) + 1
        batches[-1].append(Parcel(event, data))
    return batches


def _encoded(event: Event, form: Format) -> bytes:
    if form == "otlp":
        return otlp.log_record(event)
    if form == "ocsf":
        return orjson.dumps(to_ocsf(event))
    return orjson.dumps({"event": event.kind.removesuffix("s"), "event_id": event.id, **event.row})


class Line:
    """It follows no redirect and uses no proxy, so the token goes only where the file says."""

    def __init__(self, collector: Collector) -> None:
        self._collector, url = collector, urlsplit(collector.url)
        if collector.format == "otlp" and url.path in ("", "/"):
            url = url._replace(path="/v1/logs")
        self._url = url.geturl()
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    async def post(self, batch: Sequence[Parcel]) -> Receipt:
        try:
            body, headers, token = await asyncio.to_thread(self._request, batch)
            session = self._session = self._session or await self._open()
            async with session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                content = b""
                while len(content) < MAX_REPLY and (more := await reply.content.read(MAX_REPLY)):
                    content += more
        except aiohttp.ClientConnectorCertificateError as error:
            await self.close()  # so that a mended ca_file is read
            why = getattr(error.certificate_error, "verify_message", "it is not trusted")
            raise Undelivered(f"its certificate was refused: {why}; see ca_file") from None
        except TimeoutError:
            reason = f"it did not answer within {self._collector.timeout}s"
            raise Undelivered(reason, passing=True) from None
        except aiohttp.ClientResponseError:  # whose text has the URL, which may hold a key
            raise Undelivered("its answer is not HTTP", passing=True) from None
        except (aiohttp.ClientError, OSError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Undelivered(f"it can't be reached: {cause}", passing=True) from None
        return self._meaning(reply, content, len(batch), token)

    async def _open(self) -> aiohttp.ClientSession:
        ca_file = self._collector.ca_file
        try:
            context = await asyncio.to_thread(ssl.create_default_context, cafile=ca_file)
        except OSError as error:
            raise Undelivered(f"cannot use {ca_file} as ca_file: {error.strerror}") from None
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context),
            timeout=aiohttp.ClientTimeout(total=self._collector.timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def _request(self, batch: Sequence[Parcel]) -> tuple[bytes, dict[str, str], str]:
        collector, records = self._collector, [parcel.data for parcel in batch]
        if collector.format == "otlp":
            body, kind = otlp.export_request(records), "application/json"
        else:
            body, kind = b"\n".join(records) + b"\n", "application/x-ndjson"
        headers = {"User-Agent": f"exeat/{__version__}", **collector.headers, "Content-Type": kind}
        if collector.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 3), "gzip"
        token = ""
        if collector.token:
            try:
                token = authorization(collector.token)["Authorization"].removeprefix("Bearer ")
            except ExeatError as error:
                raise Undelivered(error.reason) from None
            usual = "Bearer" if collector.token_header.lower() == "authorization" else ""
            scheme = usual if collector.token_scheme is None else collector.token_scheme
            headers[collector.token_header] = f"{scheme} {token}".lstrip()
        return body, headers, token

    def _meaning(
        self, reply: aiohttp.ClientResponse, content: bytes, count: int, token: str
    ) -> Receipt:
        def shown(text: str) -> str:
            return printable((text.replace(token, "[the token]") if token else text).strip()[:200])

        if 200 <= reply.status < 300:
            if reply.content_type == "text/html":  # as from a sign-in page in front of it
                raise Undelivered("it answered with a web page; check its url")
            if self._collector.format != "otlp":
                return Receipt()
            rejected, reason = otlp.partial_success(content)
            return Receipt(max(0, min(rejected, count)), reason=shown(reason))
        reason = f"it answered {reply.status} {shown(content.decode(errors='replace'))}".strip()
        if reply.status in _BAD_DATA:
            return Receipt(count, True, reason)
        after = max(_seconds(reply.headers.get("Retry-After", "")), default=0)
        raise Undelivered(reason, passing=reply.status in _BUSY, after=min(after, MAX_RETRY_AFTER))


def _seconds(retry_after: str) -> Iterator[float]:
    """RFC 9110, section 10.2.3: a number, or a date."""
    with suppress(ValueError):
        yield int(retry_after)
    with suppress(ValueError, OverflowError):
        yield parsedate_to_datetime(retry_after).timestamp() - time.time()
