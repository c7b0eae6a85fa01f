"""Fetching a bundle over HTTPS, within limits of size and time."""

import http.client
import ssl
import time
import urllib.request
from collections.abc import Mapping
from typing import NamedTuple

from policies.bundles import MAX_BUNDLE
from policies.errors import ExeatError

SILENCE_SECONDS = 5
DOWNLOAD_SECONDS = 60


class Download(NamedTuple):
    archive: bytes
    etag: str


def shown(url: str) -> str:
    """A query may be a credential, as in a pre-signed URL."""
    return url.partition("?")[0]


def download(
    url: str, tls: ssl.SSLContext, headers: Mapping[str, str], etag: str
) -> Download | None:
    """None when the server still has what it gave with `etag`."""
    opener = urllib.request.OpenerDirector()  # follows no redirect, which would carry the token off
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=tls))
    if url.lower().startswith("https:"):  # plain http is on loopback
        opener.add_handler(urllib.request.ProxyHandler())
    request = urllib.request.Request(url, headers=dict(headers))
    if etag:
        request.add_header("If-None-Match", etag)
    try:
        with opener.open(request, timeout=SILENCE_SECONDS) as reply:
            if reply.status == 304 and etag:
                return None
            if reply.status != 200:
                hint = "redirects are not followed" if 300 < reply.status < 400 else ""
                raise ExeatError(f"{shown(url)} answered {reply.status}", hint)
            tag = reply.headers.get("ETag", "")
            return Download(_body(reply, shown(url)), tag if tag.isprintable() else "")
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise ExeatError(f"can't fetch {shown(url)}: {getattr(error, 'reason', error)}") from None


def _body(reply: http.client.HTTPResponse, origin: str) -> bytes:
    body, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    while chunk := reply.read1(2**16):
        body += chunk
        if len(body) > MAX_BUNDLE:
            raise ExeatError(f"{origin} is larger than {MAX_BUNDLE} bytes")
        if time.monotonic() > deadline:
            raise ExeatError(f"{origin} took more than {DOWNLOAD_SECONDS}s to send")
    return bytes(body)
