"""A request's sealed tokens, as the gate sees them: checked before it decides, applied after."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from tokenizer.draft import Draft
from tokenizer.fly.steps import Reseal, Rewrite, refused
from tokenizer.fly.tokens import Token
from tokenizer.sealed import OpenKey
from tokenizer.store import SecretStore

MAX_STEPS = 8  # tokens in one request, and processors in all of them


async def open_tokens(
    store: SecretStore, headers: Sequence[tuple[bytes, bytes]], host: str
) -> list["CarriedToken"]:
    """Raises `Refusal` unless each opens, and is for this client and this host."""
    secret = await store.own("open_key", store.surroundings.sections["tokenizer"].secret)
    return await asyncio.to_thread(_open, OpenKey(secret.reveal()), headers, host)


class CarriedToken:
    def __init__(self, token: Token) -> None:
        self._token = token
        self.limits_hosts = token.limits_hosts
        self.name = f"{'+'.join(name for name, _ in token.steps)}:{token.id}"
        self.path = next(filter(None, (step.path() for _, step in reversed(token.steps))), None)

    async def apply(self, draft: Draft) -> None:
        parameters = self._token.parameters
        target = draft.path + (b"?" + draft.query if draft.query else b"")
        own_text = not draft.body_edits and "placeholder" not in parameters
        for _, step in self._token.steps:
            request = Rewrite(draft.method, target, list(draft.headers), time.time())
            request.searchable = own_text or not draft.body_edits
            if step.reads_body(request, parameters):
                request.body = await draft.body()
            await asyncio.to_thread(step.apply, request, parameters)
            draft.headers = request.headers
            draft.hidden += request.hidden
            if request.rewritten:
                draft.set_body(request.body)
            if request.reseal:
                draft.edit_reply(partial(self._reseal, request.reseal))

    def _reseal(self, reseal: Reseal, status: int, reply: bytes) -> bytes:
        return self._token.resealed(reseal, reply) if status // 100 == 2 else reply


def _open(key: OpenKey, headers: Sequence[tuple[bytes, bytes]], host: str) -> list[CarriedToken]:
    texts = [value for name, value in headers if name.lower() == b"proxy-tokenizer"]
    passwords = [value for name, value in headers if name.lower() == b"proxy-authorization"]
    tokens = [Token(text, key) for text in texts[:MAX_STEPS]]
    if max(len(texts), sum(len(token.steps) for token in tokens)) > MAX_STEPS:
        raise refused(f"a request may have {MAX_STEPS} sealed tokens, with as many processors")
    for token in tokens:
        token.check_bearer(passwords)
        token.check_host(host)
    return list(map(CarriedToken, tokens))
