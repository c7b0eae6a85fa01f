"""Serving the webhook or the exchange: TLS whose certificate may be replaced, and a probe."""

import argparse
import asyncio
import logging
import ssl
from pathlib import Path

from aiohttp import ClientSession, TCPConnector, web

from exeat.config.service import Tls
from exeat.kubernetes.surroundings import until_stopped
from exeat.service.listening import Certificate, Site, bind, url_of
from exeat.terminal import note
from policies.errors import ExeatError

DRAIN_SECONDS = 10


def add_listener(parser: argparse.ArgumentParser, default: str) -> None:
    option = parser.add_argument
    option("--listen", default=default, metavar="ADDR:PORT", help="default: %(default)s")
    option("--tls-cert", type=Path, required=True, metavar="FILE", help="read again on a change")
    option("--tls-key", type=Path, required=True, metavar="FILE", help="its key")


def client(ca_file: Path | None) -> ClientSession:
    try:
        return ClientSession(connector=TCPConnector(ssl=ssl.create_default_context(cafile=ca_file)))
    except OSError as error:
        raise ExeatError(f"can't read certificates from {ca_file}: {error.strerror}") from None


async def host(app: web.Application, args: argparse.Namespace, what: str) -> None:
    """Until SIGTERM. `args` has what `add_listener` declared."""

    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def follow() -> None:
        while True:
            await asyncio.sleep(1)
            certificate.refresh(tls)

    logging.basicConfig(format="exeat: %(message)s")
    app.router.add_get("/healthz", healthy)
    tls = Tls(cert_file=args.tls_cert, key_file=args.tls_key)
    certificate, listener = Certificate(tls), bind(args.listen, tls=True)
    site = Site(app, DRAIN_SECONDS)
    await site.start(listener, certificate.context)
    note(f"{what} on {url_of(listener, tls=True)}")
    try:
        await until_stopped(follow())
    finally:
        await site.stop()
