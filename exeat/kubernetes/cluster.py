"""What only the API server knows of a pod: its service account's rights, and its policies."""

import asyncio
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from urllib.parse import quote

import aiohttp

from exeat.config.kubernetes import ClusterGateway
from exeat.kubernetes.hazards import refuse
from exeat.kubernetes.layout import Json, items, part
from policies.errors import ExeatError

TIMEOUT = 4  # well inside the webhook's own

# With any of these, a workload that reaches the API could become another service account, run
# something beside its sidecar, or take its fence down. By group, resource and subresource.
_POWERS = {
    ("", "serviceaccounts", ""): ("impersonate",),
    ("", "serviceaccounts", "token"): ("create",),
    ("", "pods", ""): ("create", "patch", "update"),
    ("", "pods", "exec"): ("create", "get"),
    ("", "pods", "ephemeralcontainers"): ("patch", "update"),
    ("batch", "jobs", ""): ("create",),
    ("batch", "cronjobs", ""): ("create", "patch"),
    **{
        ("apps", kind, ""): ("create", "patch")
        for kind in ("deployments", "replicasets", "statefulsets", "daemonsets")
    },
    ("networking.k8s.io", "networkpolicies", ""): ("create", "patch", "delete"),
}
_NAMESPACE_LABEL = "kubernetes.io/metadata.name"


class Cluster:
    def __init__(self, session: aiohttp.ClientSession, url: str, token_file: Path) -> None:
        self._session = session
        self._url = url
        self._token_file = token_file

    async def check_account(self, namespace: str, account: str, pod: str) -> None:
        names = {"pods": pod, "serviceaccounts": account}
        powers = [
            {"verb": verb, "group": group, "resource": resource, "subresource": below}
            | {"namespace": namespace, "name": names.get(resource, "")}
            for (group, resource, below), verbs in _POWERS.items()
            for verb in verbs
        ]
        answers = await asyncio.gather(*(self._may(namespace, account, each) for each in powers))
        refuse(
            "its service account may {verb} {resource}/{subresource}".format_map(power).rstrip("/")
            for power in compress(powers, answers)
        )

    async def check_fence(self, namespace: str, labels: Json, gateway: ClusterGateway) -> None:
        path = f"/apis/networking.k8s.io/v1/namespaces/{quote(namespace, '')}/networkpolicies"
        refuse(fence_gaps(items(await self._call("GET", path), "items"), labels, gateway))

    async def _may(self, namespace: str, account: str, power: Json) -> bool:
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        spec = {
            "user": f"system:serviceaccount:{namespace}:{account}",
            "groups": [*groups, "system:authenticated"],
            "resourceAttributes": power,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return bool((await self._call("POST", path, {"spec": spec}))["status"]["allowed"])

    async def _call(self, method: str, path: str, body: Json | None = None) -> Json:
        try:
            token = self._token_file.read_text().strip()  # the kubelet replaces it
            async with self._session.request(
                method,
                self._url + path,
                json=body,
                headers={"Authorization": f"Bearer {token}"},
                timeout=aiohttp.ClientTimeout(TIMEOUT),
                allow_redirects=False,
                raise_for_status=True,
            ) as reply:
                answer: Json = await reply.json()
        except (aiohttp.ClientError, OSError) as error:
            cause = getattr(error, "message", None) or str(error) or "no answer"
            raise ExeatError(
                f"the webhook can't ask the API server about this pod: {cause}",
                "try again, and check the webhook's ClusterRole",
            ) from None
        return answer


def fence_gaps(policies: list[Json], labels: Json, gateway: ClusterGateway) -> Iterator[str]:
    """NetworkPolicies add up, so each that selects the pod must lead only to the gateway."""
    peer = {
        "namespaceSelector": {"matchLabels": {_NAMESPACE_LABEL: gateway.namespace}},
        "podSelector": {"matchLabels": gateway.labels},
    }
    fences = [
        policy
        for policy in policies
        if "Egress" in items(policy["spec"], "policyTypes")
        and _selects(part(policy, "spec", "podSelector"), labels)
    ]
    if not fences:
        yield "no NetworkPolicy limits its egress; add its namespace to the chart's `namespaces`"
    for policy in fences:
        if any(rule.get("to") != [peer] for rule in items(policy["spec"], "egress")):
            yield f"the NetworkPolicy {policy['metadata']['name']} lets it past the gateway"


def _selects(selector: Json, labels: Json) -> bool:
    def holds(term: Json) -> bool:
        present, listed = term["key"] in labels, labels.get(term["key"]) in items(term, "values")
        outcomes = {"In": listed, "NotIn": not listed, "Exists": present}
        return outcomes.get(term["operator"], not present)

    exact = part(selector, "matchLabels").items() <= labels.items()
    return exact and all(map(holds, items(selector, "matchExpressions")))
