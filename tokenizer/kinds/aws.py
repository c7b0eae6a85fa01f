"""AWS Signature Version 4: the SDK signs with placeholder keys, and the sidecar signs again."""

import hashlib
import re
import time
from datetime import datetime
from importlib import import_module
from urllib.parse import parse_qsl

from policies.errors import Code, Refusal
from tokenizer.config import FieldNames, SecretConfig, Shape, Variable
from tokenizer.context import Context
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.secret import Secret, unavailable

_AUTHORIZATION = re.compile(
    rb"AWS4-HMAC-SHA256 Credential=[^/]+/[0-9]{8}/([a-z0-9-]{1,64})/([a-z0-9-]{1,64})/aws4_request,"
    rb" ?SignedHeaders=([^,]+), ?Signature=[0-9a-f]{64}"
)
_S3 = ("s3", "s3express", "s3-outposts", "s3-object-lambda")  # which sign a path as it is written


class Aws(SecretConfig):
    """Its source has the fields of Vault's AWS engine, or those of a `credential_process`."""

    env: Variable = "AWS_ACCESS_KEY_ID"
    query: FieldNames = ("X-Amz-Credential",)  # so that a presigned URL is refused by name
    shape: Shape | None = Shape(prefix="AKIA", length=20, alphabet="upper")

    def variables(self, placeholder: str) -> dict[str, str]:
        pretend_key = hashlib.sha256(placeholder.encode()).hexdigest()[:40]
        return {self.env: placeholder, "AWS_SECRET_ACCESS_KEY": pretend_key}

    def derive(self, material: Material, context: Context) -> Material:
        try:
            import_module("botocore.auth")  # here, since it is slow and this is not the loop
        except ImportError:
            raise unavailable("botocore is not installed", "pip install 'exeat[aws]'") from None

        def either(*names: str) -> bytes:
            return next(filter(None, (material.field(name, b"") for name in names)), b"")

        key_id = either("access_key", "AccessKeyId")
        fields = {
            "secret_key": either("secret_key", "SecretAccessKey"),
            "session_token": either("session_token", "security_token", "SessionToken"),
        }
        if not key_id or not fields["secret_key"]:
            raise unavailable("its source needs the fields access_key and secret_key")
        ends = either("Expiration").decode()
        lifetime = datetime.fromisoformat(ends).timestamp() - time.time() if ends else None
        return Material(key_id, fields, lifetime=lifetime)

    async def apply(self, secret: Secret, draft: Draft) -> None:
        region, service, signed = _scope(draft)
        if service == "sts":
            await _refuse_new_keys(draft)
        if service == "s3express" and "session" in dict(_pairs(draft.query or b"")):
            raise Refusal(
                Code.UNSAFE_FOR_SECRET,
                "CreateSession would send real keys into the sandbox",
                "set AWS_S3_DISABLE_EXPRESS_SESSION_AUTH=true",
            )
        # With a declared hash, the body streams through, and AWS checks it against that.
        body = b"" if draft.header(b"x-amz-content-sha256") else await draft.body()
        _sign(secret, draft, region, service, signed, body)


def _scope(draft: Draft) -> tuple[str, str, list[bytes]]:
    """The region, the service and the names of the headers that the client signed."""
    authorization = draft.header(b"authorization") or b""
    if b"x-amz-credential" in (draft.query or b"").lower() or not authorization:
        raise _cannot("a presigned URL", "have the SDK send the request itself")
    if authorization.startswith(b"AWS4-ECDSA"):
        raise _cannot("SigV4a", "use a regional endpoint, not a multi-region one")
    if (draft.header(b"x-amz-content-sha256") or b"").startswith(b"STREAMING-AWS4"):
        raise _cannot("a body in signed chunks", "turn off chunked encoding or payload signing")
    if not (match := _AUTHORIZATION.fullmatch(authorization)):
        raise _cannot("this Authorization header", "sign with Signature Version 4")
    return match[1].decode(), match[2].decode(), match[3].split(b";")


async def _refuse_new_keys(draft: Draft) -> None:
    """Nearly every call of STS answers with real keys."""
    asked = _pairs((draft.query or b"") + b"&" + await draft.body())
    others = asked - {("action", "GetCallerIdentity"), ("version", "2011-06-15")}
    if others or not asked or draft.header(b"x-amz-target") or draft.path != b"/":
        raise Refusal(
            Code.UNSAFE_FOR_SECRET,
            "STS would send real keys into the sandbox, so only GetCallerIdentity is signed",
            "ask the operator for a secret that holds the role's own credentials",
        )


def _pairs(form: bytes) -> set[tuple[str, str]]:
    pairs = parse_qsl(form.decode("latin-1"), keep_blank_values=True)
    return {(name.lower(), value) for name, value in pairs}


def _sign(
    secret: Secret, draft: Draft, region: str, service: str, signed: list[bytes], body: bytes
) -> None:
    from botocore.auth import S3SigV4Auth, SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import ReadOnlyCredentials

    # Our own clock, so that an agent can't have a signature made for later.
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    draft.set_header(b"X-Amz-Date", now.encode())
    draft.set_header(b"X-Amz-Security-Token", secret.reveal("session_token") or None)
    url = b"https://%b%b?%b" % (draft.headers[0][1], draft.path, draft.query or b"")
    request = AWSRequest(draft.method, url.decode(errors="replace"), data=body)
    request.context["timestamp"] = now
    for name, value in draft.headers:
        lower = name.lower()
        if lower != b"authorization" and (
            lower in signed or lower.startswith((b"x-amz-", b"host"))
        ):
            request.headers[lower.decode()] = value.decode(errors="replace")  # it appends

    keys = ReadOnlyCredentials(secret.reveal().decode(), secret.reveal("secret_key").decode(), None)
    signer = (S3SigV4Auth if service in _S3 else SigV4Auth)(keys, service, region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    signature = signer.signature(text, request)
    names = signer.signed_headers(signer.headers_to_sign(request))
    parts = f"Credential={signer.scope(request)}, SignedHeaders={names}, Signature={signature}"
    draft.set_header(b"Authorization", f"AWS4-HMAC-SHA256 {parts}".encode())
    draft.hidden.append(signature.encode())


def _cannot(mode: str, hint: str) -> Refusal:
    return Refusal(Code.UNSAFE_FOR_SECRET, f"{mode} can't be signed again", hint)
