"""Asking Kubernetes whose a service-account token is."""

import http.client
import json
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

from exeat.config.service import TokenReview
from exeat.office.client import opener_for
from exeat.office.tokens import digest
from exeat.service.errors import Unauthenticated, Unavailable
from exeat.service.principal import Pod
from policies.config import Token
from policies.disk import authorization
from policies.errors import ExeatError

TIMEOUT = 5
KEPT = 30  # seconds for which an answer stands, and so by which a deleted pod's token outlives it
MAX_KEPT = 50_000

_OWN = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_EXTRA = "authentication.kubernetes.io/"


class Reviewer:
    """It blocks, and is safe for several threads."""

    def __init__(self, config: TokenReview) -> None:
        self.config = config
        self._kept: dict[str, tuple[float, Pod]] = {}

    def review(self, token: str) -> Pod:
        now, kept = time.monotonic(), self._kept.get(digest(token))
        if kept and now < kept[0]:
            return kept[1]
        pod = self._pod(self._ask(token))
        if len(self._kept) >= MAX_KEPT:
            self._kept = {}
        self._kept[digest(token)] = now + KEPT, pod
        return pod

    def _pod(self, status: dict[str, Any]) -> Pod:
        # A server that knows nothing of audiences accepts any token of its own, and names none.
        audience = self.config.audience
        if status.get("authenticated") is not True or audience not in status.get("audiences", ()):
            hint = f"project a token with the audience {audience}"
            raise Unauthenticated("Kubernetes does not accept this token for the broker", hint)
        user = status.get("user", {})
        extra = user.get("extra", {})
        match user.get("username", "").split(":"):
            case ["system", "serviceaccount", namespace, account]:
                keys = ("pod-name", "pod-uid", "node-name")
                bound = ("".join(extra.get(_EXTRA + key, ())[:1]) for key in keys)
                return Pod(namespace, account, *bound)
        raise Unauthenticated("the token is not a service account's")

    def _ask(self, token: str) -> dict[str, Any]:
        config = self.config
        url = (config.api_url or _own_cluster()).rstrip("/")
        ca_file = config.ca_file or (None if config.api_url else _OWN / "ca.crt")
        review = {
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": token, "audiences": [config.audience]},
        }
        try:
            own = authorization(config.token or Token(file=_OWN / "token"))
            request = urllib.request.Request(
                f"{url}/apis/authentication.k8s.io/v1/tokenreviews",
                json.dumps(review).encode(),
                own | {"Content-Type": "application/json"},
            )
            with opener_for(url, ca_file, direct=True).open(request, timeout=TIMEOUT) as reply:
                if reply.status not in (200, 201):
                    raise ValueError(f"it answered {reply.status}")
                return dict(json.loads(reply.read(2**20))["status"])
        except (OSError, ValueError, KeyError, http.client.HTTPException, ExeatError) as error:
            hint = "the broker's service account must be allowed to create tokenreviews"
            raise Unavailable(f"Kubernetes could not review the token: {error}", hint) from None


def _own_cluster() -> str:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise Unavailable("the broker is not in a cluster", "set service.token_review.api_url")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
