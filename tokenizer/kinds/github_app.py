"""A GitHub App's installation tokens, each narrowed to what one chain allows."""

import json
import time
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from policies.model import Name
from tokenizer.config import Hosts, SecretConfig, Shape, Variable
from tokenizer.context import Context, Holder
from tokenizer.kinds.github_reach import Reach
from tokenizer.kinds.token_endpoint import Url, assertion, call, token_in
from tokenizer.material import Material
from tokenizer.presets import PRESETS
from tokenizer.secret import unavailable

MAX_REPOSITORIES = 500  # GitHub's limit for one token
LIFETIME = 3600


class GitHubApp(SecretConfig):
    env: Variable = "GITHUB_TOKEN"
    hosts: Hosts = tuple(PRESETS["github"]["hosts"])
    git: bool = True
    shape: Shape | None = Shape(prefix="ghs_")
    app_id: Name
    installation_id: Annotated[int, Field(ge=1)]
    owner: Name
    permissions: Annotated[dict[Name, Literal["read", "write", "admin"]], Field(min_length=1)]
    """The most that any token gets."""
    api_url: Url = "https://api.github.com"

    def scope(self, holder: Holder) -> str:
        return json.dumps(self._narrowing(holder), sort_keys=True)

    def derive(self, material: Material, context: Context) -> Material:
        narrowing = self._narrowing(context.holder) if context.holder else {"repositories": []}
        if narrowing.get("repositories") == []:  # which GitHub would take to mean all of them
            hint = "allow one in every link, or take the secret from the agent"
            raise unavailable(f"the chain allows no repository of {self.owner}", hint)
        if len(narrowing.get("repositories", ())) > MAX_REPOSITORIES:
            reason = f"the chain names over {MAX_REPOSITORIES} repositories, GitHub's limit"
            raise unavailable(reason, "name fewer, or use a wildcard")

        now, key = int(time.time()), material.value or material.field("private_key")
        # GitHub allows ten minutes, and advises starting a minute early for a clock that drifts.
        signed = assertion({"iss": self.app_id, "iat": now - 60, "exp": now + 480}, key)
        url = f"{self.api_url.rstrip('/')}/app/installations/{self.installation_id}/access_tokens"
        headers = {
            "Authorization": f"Bearer {signed}",
            "Accept": "application/vnd.github+json",
            "Content-Type": "application/json",
        }
        hint = (
            "401: check app_id and the key; 404: installation_id; "
            "422: the installation must have each permission, and each repository that a rule names"
        )
        reply = call(context, url, headers, json.dumps(narrowing).encode(), hint)
        token = token_in(reply, "token").encode()
        return Material(token, lifetime=_lifetime(reply, now), hidden=(key, signed.encode()))

    def _narrowing(self, holder: Holder) -> dict[str, Any]:
        reach = Reach.of(holder.grants, self.patterns, urlsplit(self.api_url).hostname or "")
        body: dict[str, Any] = {"permissions": reach.permissions(self.owner, self.permissions)}
        if (repositories := reach.repositories(self.owner)) is not None:
            body["repositories"] = repositories
        return body


def _lifetime(reply: dict[str, Any], now: float) -> float:
    try:
        return min(datetime.fromisoformat(reply["expires_at"]).timestamp() - now, LIFETIME)
    except (KeyError, TypeError, ValueError):
        raise unavailable("its token endpoint's reply has no expires_at", "check api_url") from None
