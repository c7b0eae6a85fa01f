"""Holds a request until a person approves it."""

import asyncio
import hashlib

from broker.interface import Approval, Broker, Petition
from policies.errors import Code, Refusal
from sidecar.gate import reasons
from sidecar.gate.ends import Upload
from sidecar.gate.judging import Allowed

MAX_SHOWN = 64 * 1024  # of a body


async def hold(broker: Broker, allowed: Allowed, upload: Upload) -> Approval:
    """Silence denies, and a client that gives up withdraws its request."""
    asking = asyncio.ensure_future(broker.approval(await _petition(allowed, upload)))
    leaving = asyncio.ensure_future(upload.abandoned())
    try:
        await asyncio.wait((asking, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not asking.done():
            raise Refusal(Code.CLIENT_CLOSED, "the request ended while it waited for approval")
        return asking.result()
    finally:
        asking.cancel()
        leaving.cancel()


async def _petition(allowed: Allowed, upload: Upload) -> Petition:
    request, question = allowed.request, allowed.question
    # Read first, so that what is shown is what will be sent. A tunnel or a pack would never end.
    readable = request.path and not (request.git and request.git.updates)
    body = await upload.prefix(MAX_SHOWN + 1) if readable and not request.websocket else b""
    query = "" if request.query is None else "?" + request.query.decode(errors="replace")
    asks = allowed.decision.asks
    return Petition(
        context=allowed.standing.context,
        summary=reasons.describe(question),
        method=request.methods[0] or "CONNECT",
        url=f"{request.protocol}://{request.endpoint}{request.path}{query}",
        secrets=question.secrets,
        asks=asks,
        body=body[:MAX_SHOWN],
        body_is_whole=len(body) <= MAX_SHOWN and bool(readable) and not request.websocket,
        likeness=hashlib.sha256(ascii((question, query, asks)).encode()).hexdigest(),
    )
