"""The admission webhook: `/mutate` injects, and `/validate` judges what is finally stored."""

import asyncio
import base64
import json
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from ipaddress import IPv4Address
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from broker.chains import LOCAL_ISSUER
from exeat.config import Config
from exeat.kubernetes import layout
from exeat.kubernetes.cluster import Cluster
from exeat.kubernetes.injection import inject, inject_ephemeral
from exeat.kubernetes.layout import Json, items, part
from exeat.kubernetes.plan import plan_for
from exeat.kubernetes.validation import check_change, check_new, holds_token, is_governed
from exeat.service.principal import account_runs
from exeat.terminal import note
from policies.errors import ExeatError

MAX_REVIEW = 7 * 2**20  # the API server takes objects of 3 MiB, and a review holds two
NODES = "system:nodes"

type Judge = Callable[[Json], Awaitable[Json | None]]
"""From a request to the changed pod, if any. Raises `ExeatError` to refuse."""


class Webhook:
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config = config
        self._cluster = cluster

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REVIEW)
        app.router.add_post("/mutate", partial(_review, self.mutate))
        app.router.add_post("/validate", partial(_review, self.validate))
        return app

    async def mutate(self, request: Json) -> Json | None:
        pod = request["object"]
        if request["operation"] == "CREATE":
            return inject(pod, await self._config_for(pod))
        if request.get("subResource") == "ephemeralcontainers" and is_governed(pod):
            return inject_ephemeral(pod, request["oldObject"], self._config)
        return None

    async def validate(self, request: Json) -> None:
        match request["kind"]["kind"]:
            case "PodExecOptions":
                if request["object"].get("container") in layout.CONTAINERS:
                    raise ExeatError("the sidecar holds real secrets, so nothing may be run in it")
            case "TokenRequest":
                self._check_token(request["object"], request["userInfo"])
            case _:
                await self._check_pod(request)

    def _check_token(self, asked: Json, user: Json) -> None:
        """The built-in role `edit` may ask for tokens, and this one gets real secrets."""
        audience = self._config.kubernetes.audience
        if audience in items(asked["spec"], "audiences") and NODES not in items(user, "groups"):
            raise ExeatError(f"only a kubelet may ask for a token with the audience {audience}")

    async def _check_pod(self, request: Json) -> None:
        pod, namespace = request["object"], request["namespace"]
        labels = part(pod, "metadata", "labels")
        if request["operation"] == "CREATE":
            plan = check_new(pod, await self._config_for(pod))
            account = pod["spec"].get("serviceAccountName") or "default"
            self._check_identity(namespace, account, plan.agents)
            if holds_token(pod):
                await self._cluster.check_account(namespace, account, request.get("name", ""))
        else:
            check_change(pod, request["oldObject"], self._config)
            if labels == part(request["oldObject"], "metadata", "labels"):
                return
        if labels.get(layout.MODE) == "gateway" and (gateway := self._config.kubernetes.gateway):
            await self._cluster.check_fence(namespace, labels, gateway)

    def _check_identity(self, namespace: str, account: str, agents: tuple[str, ...]) -> None:
        """The broker decides again. Here, the refusal reaches whoever made the pod."""
        config = self._config
        runs = account_runs(config, namespace, account)
        for agent in agents:
            if not runs.covers(LOCAL_ISSUER, config.project, config.agent_path(agent)):
                raise ExeatError(
                    f"the service account {namespace}/{account} may not run as {agent}",
                    "add it under `identities:` in the broker's configuration",
                )

    async def _config_for(self, pod: Json) -> Config:
        """With the gateway's address, if this pod needs it."""
        config, gateway = self._config, self._config.kubernetes.gateway
        if gateway is None or gateway.address or plan_for(pod, config).mode != "gateway":
            return config
        host = urlsplit(gateway.url).hostname
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, family=socket.AF_INET)
        except OSError as error:
            raise ExeatError(f"can't find the gateway {host}: {error.strerror}") from None
        gateway = gateway.model_copy(update={"address": min(IPv4Address(e[4][0]) for e in found)})
        return replace(config, kubernetes=config.kubernetes.model_copy(update={"gateway": gateway}))


async def _review(judge: Judge, incoming: web.Request) -> web.Response:
    """Any other exception is a 500, which the API server takes for a refusal too."""
    try:
        request = (await incoming.json())["request"]
        response: Json = {"uid": request["uid"], "allowed": True}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise web.HTTPBadRequest(text="this is not an AdmissionReview\n") from None
    try:
        if changed := await judge(request):
            patch = json.dumps(list(differences(request["object"], changed)))
            response |= {
                "patchType": "JSONPatch",
                "patch": base64.b64encode(patch.encode()).decode(),
            }
    except ExeatError as error:
        text = f"{error.reason}\n  fix: {error.hint}" if error.hint else error.reason
        response |= {"allowed": False, "status": {"code": 403, "message": text}}
        note(f"refused {request.get('namespace')}/{request.get('name', '')}: {error.reason}")
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.json_response(review)


def differences(old: Json, new: Json, at: str = "") -> Iterator[dict[str, Any]]:
    """As a JSON Patch (RFC 6902). A list that differs is replaced whole."""
    for key in old | new:
        path = f"{at}/{key.replace('~', '~0').replace('/', '~1')}"
        if key not in new:
            yield {"op": "remove", "path": path}
        elif isinstance(old.get(key), dict) and isinstance(new[key], dict):
            yield from differences(old[key], new[key], path)
        elif key not in old or old[key] != new[key]:
            yield {"op": "add", "path": path, "value": new[key]}
