"""The other evaluator: an OPA server, through opa-python-client.

Rego that is uploaded goes below a name made from its hash. So a new revision appears all at once,
and sidecars on different revisions can share a server without overwriting each other's rules.
"""

import asyncio
import hashlib
import os
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import orjson
import requests
from opa_client import OpaClient
from opa_client.errors import RegoParseError
from requests.adapters import HTTPAdapter

from policies.builtin import read_decision
from policies.bundles import Bundle
from policies.config import PolicyConfig
from policies.disk import Disk, authorization
from policies.errors import Code, ExeatError, Refusal
from policies.host_functions import READS_THE_CLOCK
from policies.layout import rego_input
from policies.org import Answers, Asker
from policies.questions import Decision, Question
from policies.reads import code_of, uses

WORKERS = 8
UPLOAD_SECONDS = 20  # for each module, since OPA compiles all that it holds again

_CHAIN_REGO = Path(__file__).parent / "rego/exeat/chain/chain.rego"
_ASK_CHAIN = "data.exeat.chain.decision with data.links as input.links with input as input.request"
# The mark is sent first and this module last, so a server that restarted in between gives no
# result, and never that of half a policy.
_ENTRY = """package {name}_entry

ready if data.exeat_uploads["{mark}"]

result := answer if {{
	ready
	answer := {query}
}}
"""


class Server:
    def __init__(self, config: PolicyConfig, disk: Disk) -> None:
        self._config = config
        self._tls = _Trusting(disk.tls(config.opa_ca_file))
        self._workers = ThreadPoolExecutor(WORKERS, "opa")
        self.asking = self._client(config.timeout)
        self.uploading = self._client(UPLOAD_SECONDS)

    async def run[T](self, work: Callable[[], T]) -> T:
        """Off the event loop. Work still queued at the time limit is dropped."""
        try:
            async with asyncio.timeout(self._config.timeout):
                return await asyncio.wrap_future(self._workers.submit(work))
        except (TimeoutError, requests.Timeout):
            reason = f"the OPA server did not decide within {self._config.timeout:g}s"
            raise Refusal(Code.POLICY_TIMEOUT, reason, retry_after=1) from None
        except Refusal:
            raise
        except Exception as error:  # the client has no one base for its errors
            raise Refusal(Code.POLICY_FAILED, failure(error), retry_after=1) from None

    def _client(self, timeout: float) -> OpaClient:
        url = urlsplit(self._config.opa_url or "")
        host, secure = str(url.hostname), url.scheme == "https"
        client = OpaClient(
            host=f"[{host}]" if ":" in host else host,
            port=url.port or (443 if secure else 80),
            version=f"{url.path.rstrip('/').removesuffix('/v1')}/v1".lstrip("/"),
            ssl=secure,
            retries=0,
            timeout=timeout,
        )
        # The client has no options for these.
        session = client._session
        session.trust_env, session.max_redirects, session.auth = False, 0, self._authorise
        session.mount("https://", self._tls)
        session.mount("http://", HTTPAdapter(max_retries=0))
        return client

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(authorization(self._config.opa_token))
        return request


class _Trusting(HTTPAdapter):
    """Trusts what the context does, and adds no roots of its own."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(max_retries=0)
        self.init_poolmanager(1, WORKERS, ssl_context=tls)

    def cert_verify(self, *_: Any) -> None:
        pass  # the context verifies; this would load requests' own roots into it


def failure(error: Exception) -> str:
    """In words that an agent may read: no address, and nothing of the policy."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the OPA server answered {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "the OPA server's certificate is not trusted"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the OPA server can't be reached"
    return "the OPA server could not be asked, or its answer could not be read"


class Upload:
    """Rego and data that we put on the server, and put there again when it has lost them."""

    def __init__(self, server: Server, sources: Sequence[str], data: Any, query: str) -> None:
        digest = hashlib.sha256(orjson.dumps([sources, data, query])).hexdigest()
        self.name = f"exeat_{digest[:32]}"
        self._server = server
        self._modules = [_moved(source, self.name) for source in sources]
        self._data = data
        self._query = query.replace("data.", f"data.{self.name}.")
        self._sending = threading.Lock()

    def ask(self, document: dict[str, Any]) -> Any:
        reply = self._server.asking.query_rule(document, f"{self.name}_entry", "result")
        if "result" in reply:
            return reply["result"]
        if self._sending.acquire(blocking=False):
            try:
                self.send()
            except ExeatError:
                raise Refusal(Code.POLICY_FAILED, "the OPA server refuses the policy") from None
            finally:
                self._sending.release()
        raise Refusal(Code.POLICY_FAILED, "the OPA server had lost the policy", retry_after=1)

    def send_if_absent(self) -> None:
        with suppress(requests.HTTPError):  # sending will say why
            if self._server.uploading.query_rule({}, f"{self.name}_entry", "ready").get("result"):
                return
        self.send()

    def send(self) -> None:
        client, mark = self._server.uploading, os.urandom(8).hex()
        entry = _ENTRY.format(name=self.name, mark=mark, query=self._query)
        try:
            client.update_or_create_data({}, f"exeat_uploads/{mark}")
            client.update_or_create_data(self._data, self.name)
            self._send_modules()
            client.update_policy_from_string(entry, f"{self.name}/entry", rego_compat=False)
        except RegoParseError as error:  # for any refusal at all
            raise ExeatError(
                f"the OPA server refuses the policy: {error}",
                "let exeat write to it, or load the Rego there yourself and set opa_url alone",
            ) from None

    def _send_modules(self) -> None:
        """OPA compiles each as it comes, so one that uses another must wait for a later round."""
        waiting = dict(enumerate(self._modules))
        while waiting:
            before, errors = len(waiting), []
            for number, module in list(waiting.items()):
                try:
                    self._server.uploading.update_policy_from_string(
                        module, f"{self.name}/{number}", rego_compat=False
                    )
                    del waiting[number]
                except RegoParseError as error:
                    errors.append(error)
            if len(waiting) == before:
                raise errors[0]


def _moved(source: str, name: str) -> str:
    """The module, with its package and all that it reads of `data` moved below `name`."""
    code = code_of(source)
    package = next(uses(r"package\s+", code), None)
    inserts = [(use.end(), f".{name}") for use in uses("data", code)]
    for at, text in sorted([*inserts, (package.end() if package else 0, f"{name}.")], reverse=True):
        source = source[:at] + text + source[at:]
    return source


class ChainOnServer:
    """The built-in Rego. The chain goes with each request."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.upload = Upload(server, [_CHAIN_REGO.read_text("utf-8")], {}, _ASK_CHAIN)

    async def decide(self, asker: Asker, question: Question) -> Decision:
        document = asker.laid_out | {"request": rego_input(question)}
        return await self._server.run(lambda: read_decision(self.upload.ask(document)))


class BundleOnServer:
    """A team's Rego, as we uploaded it."""

    cacheable = False  # it may call out

    def __init__(self, server: Server, bundle: Bundle) -> None:
        if not bundle.sources:
            raise ExeatError(f"{bundle.origin} holds no Rego to send to the OPA server")
        self._server = server
        self.upload = Upload(server, bundle.sources, bundle.data, "data.exeat.org")
        self.reads_clock = READS_THE_CLOCK.encode() in bundle.wasm  # in its table of built-ins

    async def answer(self, documents: list[dict[str, Any]], now: float | None) -> Answers:
        return Answers(await self._server.run(lambda: list(map(self.upload.ask, documents))))


class ServersOwn:
    """The `exeat.org` that the server holds by its own means. Nothing is written to it."""

    cacheable = False
    reads_clock = True  # for all we know

    def __init__(self, server: Server) -> None:
        self._server = server

    async def answer(self, documents: list[dict[str, Any]], now: float | None) -> Answers:
        return await self._server.run(lambda: self.ask(documents))

    def ask(self, documents: list[dict[str, Any]]) -> Answers:
        query = self._server.asking.query_rule
        replies = [query(each, "exeat.org", None, {"provenance": True}) for each in documents]
        if not all("result" in reply for reply in replies):
            raise Refusal(
                Code.POLICY_FAILED,
                "the OPA server has no package exeat.org",
                "the operator must load it there, or name it in policy.rego",
            )
        bundles = replies[0].get("provenance", {}).get("bundles", {})
        revisions = {name: bundle.get("revision") for name, bundle in bundles.items()}
        detail = {"opa_bundles": revisions} if revisions else None
        return Answers([reply["result"] for reply in replies], detail)
