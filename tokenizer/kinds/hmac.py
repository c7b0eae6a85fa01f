"""An HMAC of the body in a header, as the receivers of webhooks ask for."""

import base64
import hmac
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from tokenizer.config import HeaderName, HeaderNames, SecretConfig, Variable
from tokenizer.draft import Draft
from tokenizer.secret import Secret


class Hmac(SecretConfig):
    ambient: ClassVar[bool] = True  # a signature made with a placeholder would not show it

    env: Variable = ""  # for a program that will not start without a key
    headers: Annotated[HeaderNames, Field(max_length=0)] = ()
    header: HeaderName
    algorithm: Literal["sha1", "sha256", "sha384", "sha512"] = "sha256"
    encoding: Literal["hex", "base64"] = "hex"
    prefix: Annotated[str, Field(pattern=r"^([!-~][ -~]{0,63})?$")] = ""

    async def apply(self, secret: Secret, draft: Draft) -> None:
        digest = hmac.digest(secret.reveal(), await draft.body(), self.algorithm)
        signature = digest.hex().encode() if self.encoding == "hex" else base64.b64encode(digest)
        draft.set_header(self.header.encode(), self.prefix.encode() + signature)
        draft.hidden.append(signature)
