"""sample.py FOLDER ADDRESS PORT: an API whose /whoami wants the token that is kept in Vault."""

import hmac
import ssl
import sys
from pathlib import Path

from aiohttp import web


def serve(folder: Path, address: str, port: int) -> None:
    wanted = b"Bearer " + (folder / "api.token").read_bytes()

    async def index(request: web.Request) -> web.Response:
        return web.Response(text="Try /whoami.\n")

    async def whoami(request: web.Request) -> web.Response:
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        if hmac.compare_digest(shown, wanted):
            return web.Response(text="The API got the real token.\n")
        return web.Response(text="That is not the token.\n", status=401)

    app, context = web.Application(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    app.add_routes([web.get("/", index), web.get("/whoami", whoami)])
    context.load_cert_chain(folder / "tls.pem", folder / "tls.key")
    web.run_app(app, host=address, port=port, ssl_context=context, shutdown_timeout=1)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
