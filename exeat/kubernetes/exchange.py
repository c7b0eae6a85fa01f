"""Carries a relay's three calls to the broker, so that its pod needs no way there.

It runs beside the gateway and holds no credential: each call brings the pod's own token.
"""

import aiohttp
from aiohttp import web

from exeat.kubernetes.terms import PATHS
from exeat.service.errors import Unavailable, to_wire

MAX_BODY = 256 * 1024
TIMEOUT = 20


def app(session: aiohttp.ClientSession, broker_url: str) -> web.Application:
    async def carry(request: web.Request) -> web.Response:
        headers = {"Content-Type": "application/json"}
        headers["Authorization"] = request.headers.get("Authorization", "")
        try:
            async with session.post(
                broker_url + request.path,
                data=await request.read(),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(TIMEOUT),
            ) as reply:
                body = await reply.read()
        except (aiohttp.ClientError, OSError, ValueError):
            status, refusal = to_wire(Unavailable("the gateway can't reach the broker"))
            return web.json_response(refusal, status=status)
        return web.Response(status=reply.status, body=body, content_type="application/json")

    application = web.Application(client_max_size=MAX_BODY)
    application.add_routes(web.post(path, carry) for path in PATHS)
    return application
