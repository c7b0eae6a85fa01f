"""The processors that put a value, or a signature, into a request."""

import hashlib
import hmac
import re
from typing import Literal

from tokenizer.fly.steps import (
    MAX_BODY,
    Base64,
    Fields,
    Parameters,
    Processor,
    Rewrite,
    invalid,
    refused,
)

DEFAULT_PLACEHOLDER = "{{ACCESS_TOKEN}}"

_HEADER = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")
# The request has been judged by then, so nothing may change where it goes or how it is read.
_RESERVED = re.compile(
    r"host|connection|keep-alive|upgrade|te|trailer|expect|transfer-encoding|http2-settings"
    r"|content-(length|type|encoding)|(grpc-)?accept-encoding|proxy-.*|sec-websocket-.*"
    r"|x-(http-method(-override)?|method-override|original-url|rewrite-url)|mcp-(method|name)"
)
_SCOPE = re.compile(rb"Credential=[^/]*/([0-9]{8})/([\w-]+)/([\w-]+)/aws4_request")
_UNSIGNED = re.compile(rb"(?i)authorization|accept-encoding|te|via|x-forwarded-.*|x-request-start")


class _IntoHeader(Processor):
    fmt: str = ""
    allowed_fmt: list[str] | None = None
    dst: str = ""
    allowed_dst: list[str] | None = None

    def format(self, parameters: Parameters, directives: str) -> tuple[bytes, str, bytes]:
        """The text before the directive, its letter, and the text after it."""
        default = f"Bearer %{directives[0]}"
        text = _choose(parameters.get("fmt"), self.fmt, self.allowed_fmt, default)
        if not (parts := re.fullmatch(f"([^%]*)%([{directives}])([^%]*)", text)):
            raise invalid(f"bad fmt: it must be one that the token allows, with one {default[-2:]}")
        return parts[1].encode(), parts[2], parts[3].encode()

    def header(self, parameters: Parameters) -> str:
        asked = parameters.get("dst")
        allowed = self.allowed_dst and [each.title() for each in self.allowed_dst]
        name = _choose(asked and asked.title(), self.dst.title(), allowed, "Authorization")
        if not _HEADER.fullmatch(name) or _RESERVED.fullmatch(name.lower().replace("_", "-")):
            raise refused(
                "bad dst: the sealed token may not go in that header",
                "name one that the token allows, and that does not route or frame the request",
            )
        return name


class Inject(_IntoHeader):
    token: str

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        before, _, after = self.format(parameters, "s")
        request.set(self.header(parameters), before + request.hide(self.token) + after)


class InjectHmac(_IntoHeader):
    key: Base64
    hash: Literal["sha256", ""] = "sha256"

    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        return "msg" not in parameters

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        if not self.key:
            raise invalid("its HMAC key is empty")
        before, case, after = self.format(parameters, "xX")
        message = parameters["msg"].encode() if "msg" in parameters else request.body
        digest = hmac.digest(self.key, message, "sha256").hex()
        signature = request.hide(digest.upper() if case == "X" else digest)
        request.set(self.header(parameters), before + signature + after)


class InjectBody(Processor):
    token: str
    placeholder: str = ""

    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        return True

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        _replace(request, parameters.get("placeholder") or self.placeholder, self.token)


class _Pair(Fields):
    access_token: str = ""
    refresh_token: str = ""

    def chosen(self, parameters: Parameters) -> str:
        return self.refresh_token if parameters.get("st") == "refresh" else self.access_token


class OAuth2(Processor):
    token: _Pair

    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        return bool(parameters.get("placeholder"))

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        if placeholder := parameters.get("placeholder"):
            _replace(request, placeholder, self.token.chosen(parameters))
        else:
            request.set("Authorization", b"Bearer " + request.hide(self.token.chosen(parameters)))


class OAuth2Body(Processor):
    token: _Pair
    placeholder: str = ""

    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        return True

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        placeholder = parameters.get("placeholder") or self.placeholder
        _replace(request, placeholder, self.token.chosen(parameters))


class SigV4(Processor):
    access_key: str
    secret_key: str
    no_swap: bool = False

    def reads_body(self, request: Rewrite, parameters: Parameters) -> bool:
        return not request.get("X-Amz-Content-Sha256")

    def apply(self, request: Rewrite, parameters: Parameters) -> None:
        try:
            from botocore.auth import S3SigV4Auth, SigV4Auth
            from botocore.awsrequest import AWSRequest
            from botocore.credentials import Credentials
        except ImportError:
            raise invalid("sigv4_processor needs botocore, in the extra exeat[aws]") from None

        if not (scope := _SCOPE.search(request.get("Authorization"))):
            raise refused("sigv4_processor needs a request that is signed already, with any key")
        day, region, service = (part.decode() for part in scope.groups())
        signer = S3SigV4Auth if service == "s3" else SigV4Auth  # S3 does not normalise paths
        if not self.no_swap:  # tokens were sealed for a tokenizer that mixed the two up
            region, service = service, region
        when = request.get("X-Amz-Date") or f"{day}T000000Z".encode()
        request.set("X-Amz-Date", when)
        digest = request.get("X-Amz-Content-Sha256")
        if digest.startswith(b"STREAMING-AWS4"):
            raise refused(
                f"{digest[:60].decode('latin-1')} signs each chunk, so it can't be redone"
            )

        request.hide(self.access_key)
        request.hide(self.secret_key)
        auth = signer(Credentials(self.access_key, self.secret_key), service, region)
        host = request.get("Host").decode()
        aws = AWSRequest(request.method, f"https://{host}{request.target.decode('latin-1')}")
        for name, value in request.headers:
            if not _UNSIGNED.fullmatch(name):
                aws.headers[name.decode()] = value.decode(errors="replace")
        aws.context["timestamp"] = when.decode("latin-1")
        canonical = auth.canonical_request(aws).rpartition("\n")[0]
        payload = digest.decode("latin-1") or hashlib.sha256(request.body).hexdigest()
        text = auth.string_to_sign(aws, f"{canonical}\n{payload}")
        signature = request.hide(auth.signature(text, aws))
        signed = auth.signed_headers(auth.headers_to_sign(aws))
        start = f"AWS4-HMAC-SHA256 Credential={auth.scope(aws)}, SignedHeaders={signed}"
        request.set("Authorization", start.encode() + b", Signature=" + signature)


def _choose(asked: str | None, fixed: str, allowed: list[str] | None, default: str) -> str:
    """Empty if the token does not allow it."""
    choice = asked if asked is not None else fixed or (allowed[0] if allowed else default)
    fits = fixed in ("", choice) and (allowed is None or choice in allowed)
    return choice if fits else ""


def _replace(request: Rewrite, placeholder: str, token: str) -> None:
    # Were a guess at an earlier value replaced, the body's length would tell that it was right.
    if not request.searchable:
        raise refused(
            "the body already holds a sealed value, so no other placeholder can be replaced",
            "seal both in one multi_processor, each with its own placeholder",
        )
    old, new = (placeholder or DEFAULT_PLACEHOLDER).encode(), request.hide(token)
    if len(request.body) + request.body.count(old) * (len(new) - len(old)) > MAX_BODY:
        raise refused(f"with the sealed token in it, the body would be over {MAX_BODY} bytes")
    request.set_body(request.body.replace(old, new))
