"""Access tokens for a Google service account, from its JSON key (RFC 7523)."""

import time
from typing import Annotated

from pydantic import Field

from policies.model import ONE_OR_MANY
from tokenizer.config import SecretConfig, Shape, Variable
from tokenizer.context import Context
from tokenizer.kinds.token_endpoint import Url, assertion, call_with_form, lifetime_in, token_in
from tokenizer.material import Material

AUDIENCE = "https://oauth2.googleapis.com/token"
_GRANT = "urn:ietf:params:oauth:grant-type:jwt-bearer"


class Google(SecretConfig):
    env: Variable = "CLOUDSDK_AUTH_ACCESS_TOKEN"
    shape: Shape | None = Shape(prefix="ya29.", length=128)
    scopes: Annotated[tuple[str, ...], Field(min_length=1), ONE_OR_MANY]
    subject: str = ""
    """The user to act as, under domain-wide delegation."""
    token_url: Url = AUDIENCE
    """The key's own `token_uri` is not used: where the sidecar calls is for review here."""

    def derive(self, material: Material, context: Context) -> Material:
        now, key = int(time.time()), material.field("private_key")
        claims = {
            "iss": material.field("client_email").decode(),
            "scope": " ".join(self.scopes),
            "aud": AUDIENCE,
            "iat": now,
            "exp": now + 600,
            **({"sub": self.subject} if self.subject else {}),
        }
        signed = assertion(claims, key, material.field("private_key_id", b"").decode())
        form = {"grant_type": _GRANT, "assertion": signed}
        hint = "check that the key is enabled, its scopes and subject, and this machine's clock"
        reply = call_with_form(context, self.token_url, {}, form, hint)
        token = token_in(reply, "access_token").encode()
        return Material(token, lifetime=lifetime_in(reply), hidden=(key, signed.encode()))
