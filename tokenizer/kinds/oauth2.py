"""OAuth 2.0 access tokens, from client credentials or a refresh token (RFC 6749, 4.4 and 6)."""

import time
from base64 import b64encode
from dataclasses import replace
from typing import Annotated, Any, Literal
from urllib.parse import quote_plus

from pydantic import Field, field_validator

from policies.model import ONE_OR_MANY
from tokenizer.config import SecretConfig
from tokenizer.context import Context, Surroundings
from tokenizer.kinds.rotation import FolderShelf, Keeper, Kept
from tokenizer.kinds.token_endpoint import Url, call_with_form, lifetime_in, token_in
from tokenizer.material import Material
from tokenizer.secret import unavailable

_OURS = ("grant_type", "scope", "client_id", "client_secret", "refresh_token")


class OAuth2(SecretConfig):
    token_url: Url
    grant: Literal["client_credentials", "refresh_token"] = "client_credentials"
    client_id: str = ""
    client_auth: Literal["basic", "body"] = "basic"
    scopes: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    parameters: dict[str, str] = Field(default_factory=dict)
    """More for the form, such as `audience`."""

    @field_validator("parameters")
    @classmethod
    def _only_extras(cls, parameters: dict[str, str]) -> dict[str, str]:
        if parameters.keys() & _OURS:
            raise ValueError(f"exeat itself sends {', '.join(_OURS)}; leave them out")
        return parameters

    def derive(self, material: Material, context: Context) -> Material:
        needed = "refresh_token" if self.grant == "refresh_token" else "client_secret"
        if material.value and not material.value.lstrip().startswith(b"{"):
            material = Material(fields={needed: material.value})
        credential, secret = material.field(needed), material.field("client_secret", b"")
        client = self.client_id or material.field("client_id", b"").decode()
        if not client:
            raise unavailable("it has no client_id", "add that key, or that field to its source")

        form = {"grant_type": self.grant, **self.parameters}
        form |= {"scope": " ".join(self.scopes)} if self.scopes else {}
        login = b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode())  # section 2.3.1
        headers = {}
        if secret and self.client_auth == "basic":
            headers["Authorization"] = f"Basic {login.decode()}"
        else:
            form |= {"client_id": client} | ({"client_secret": secret.decode()} if secret else {})

        if self.grant == "refresh_token":
            made = self._refresh(credential.decode(), headers, form, context)
        else:
            reply = self._ask(headers, form, context)
            made = Material(token_in(reply, "access_token").encode(), lifetime=lifetime_in(reply))
        return replace(made, hidden=(credential, secret, login, *made.hidden))

    def _refresh(
        self, first: str, headers: dict[str, str], form: dict[str, str], context: Context
    ) -> Material:
        home, shelf = context.surroundings.home, context.surroundings.shelf
        if not (shelf := shelf or (FolderShelf(home) if home else None)):
            raise unavailable("a refresh token needs a state folder to be kept in")
        keeper = context.surroundings.shared(_keepers).setdefault(first, Keeper(shelf, first))
        request = repr((self.token_url, sorted(form.items())))
        with keeper.turn() as kept:
            now = time.time()
            # Short of half, when it falls due again, so that nobody is handed the same one twice.
            fresh_until = kept.issued_at + (kept.expires_at - kept.issued_at) * 0.4
            if kept.request != request or not kept.issued_at <= now < fresh_until:
                reply = self._ask(headers, form | {"refresh_token": kept.refresh_token}, context)
                successor = str(reply.get("refresh_token") or kept.refresh_token)
                try:
                    access, until = token_in(reply, "access_token"), now + lifetime_in(reply)
                    kept = Kept(successor, access, request, now, until)
                finally:  # whatever else the reply holds, the old token is spent
                    keeper.save(replace(kept, refresh_token=successor))
        hidden = (kept.refresh_token.encode(),)
        return Material(kept.access_token.encode(), lifetime=kept.expires_at - now, hidden=hidden)

    def _ask(
        self, headers: dict[str, str], form: dict[str, str], context: Context
    ) -> dict[str, Any]:
        hint = "check its source, client_id, client_auth and scopes"
        return call_with_form(context, self.token_url, headers, form, hint)


def _keepers(surroundings: Surroundings) -> dict[str, Keeper]:
    return {}
