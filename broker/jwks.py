"""An issuer's published keys: fetched over HTTPS, and cached in the state folder."""

import hashlib
import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from broker.home import private_folder
from broker.keyfiles import MAX_KEY_BYTES, parse_public_keys, to_jwks
from policies.errors import ExeatError

CACHE_VERSION = 1
TIMEOUT = 5
RETRY = 10  # seconds between two tries, however often keys are asked for
GRACE = 3600  # how long keys outlive a refresh that fails: blocking it must not keep them for ever


@dataclass(slots=True)
class _Cached:
    version: int = CACHE_VERSION
    jwks: str = ""
    fetched: float = 0
    tried: float = 0
    problem: str = ""


def keys_at(
    url: str, ca_file: Path | None, refresh: int, home: Path, now: float, eager: bool = False
) -> list[Ed25519PublicKey]:
    """Fetches once the cache is `refresh` seconds old; if `eager`, as soon as it is polite to."""
    name = hashlib.sha256(os.fsencode(f"{url}\0{ca_file}")).hexdigest()
    path = private_folder(private_folder(home) / "jwks") / f"{name}.json"
    cached = _load(path)
    due = eager or not cached.jwks or not 0 <= now - cached.fetched < refresh
    if due and not 0 <= now - cached.tried < min(RETRY, refresh):
        try:
            published = parse_public_keys(_fetch(url, ca_file), url)
            cached = _Cached(jwks=json.dumps(to_jwks(published)), fetched=now, tried=now)
        except ExeatError as error:
            cached.tried, cached.problem = now, error.reason
        _save(path, cached)
    if not cached.jwks or abs(now - cached.fetched) >= refresh + GRACE:
        raise ExeatError(cached.problem or f"{url} has not been fetched")
    return parse_public_keys(cached.jwks.encode(), url)


def _fetch(url: str, ca_file: Path | None) -> bytes:
    import http.client
    import ssl
    import urllib.request as web

    try:
        context = ssl.create_default_context(cafile=ca_file)
        opener = web.OpenerDirector()  # with no handler for redirects, or for other schemes
        opener.add_handler(web.ProxyHandler())
        opener.add_handler(web.HTTPSHandler(context=context))
        deadline, body = time.monotonic() + TIMEOUT, b""
        with opener.open(web.Request(url, headers={"User-Agent": "exeat"}), None, TIMEOUT) as reply:
            if reply.status != 200:
                raise ValueError(f"it answered {reply.status}")
            while piece := reply.read1(65536):
                body += piece
                if len(body) > MAX_KEY_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it is over {MAX_KEY_BYTES:,} bytes, or took {TIMEOUT}s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ExeatError(f"can't fetch {url}: {getattr(error, 'reason', error)}") from None
    return body


def _load(path: Path) -> _Cached:
    with suppress(OSError, ValueError, TypeError):  # what can't be used is fetched again
        if (cached := _Cached(**json.loads(path.read_bytes()))).version == CACHE_VERSION:
            return cached
    return _Cached()


def _save(path: Path, cached: _Cached) -> None:
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete_on_close=False) as draft:
            json.dump(asdict(cached), draft)
            draft.close()
            os.replace(draft.name, path)
    except OSError:
        with suppress(OSError):
            path.unlink()  # or a full disk would keep a withdrawn key
