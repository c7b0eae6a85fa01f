"""Reading one credential: which placeholders it holds, and whether it holds anything else."""

import base64
import binascii
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote_to_bytes

from tokenizer.shapes import looks_like_a_token

# Servers read X_Api_Key as X-Api-Key and api.key as api_key, so names are compared folded.
LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
SEPARATORS = b"-_. +"


def fold(name: bytes) -> bytes:
    return name.translate(LOWER, SEPARATORS)


def _folded(names: str) -> frozenset[bytes]:
    return frozenset(map(fold, names.encode().split()))


# Cookie is left out: ordinary clients send back the cookies of load balancers.
WELL_KNOWN_HEADERS = _folded(
    "Authorization X-Authorization Api-Key X-Api-Key Api-Token X-Api-Token Auth-Token X-Auth-Token"
    " X-Auth-Key Access-Token X-Access-Token Private-Token Job-Token Deploy-Token X-Goog-Api-Key"
    " X-Amz-Security-Token X-Vault-Token X-Consul-Token Ocp-Apim-Subscription-Key DD-Api-Key"
    " X-JFrog-Art-Api X-NuGet-ApiKey X-Shopify-Access-Token X-Figma-Token Circle-Token"
)
WELL_KNOWN_PARAMETERS = _folded(
    "access_token api_key api_token auth_token oauth_token private_token job_token bearer_token"
    " client_secret authorization x-api-key subscription-key X-Amz-Credential X-Goog-Credential"
)
# As often a sort key or a page marker, so these count only when the value has a token's prefix.
AMBIGUOUS_PARAMETERS = _folded("key token auth")

_MARK = b"\n"  # stands for a placeholder; no header holds one
_BASIC = re.compile(rb"([ \t]*basic[ \t]+)([A-Za-z0-9+/]+)=*[ \t]*", re.IGNORECASE)
# A placeholder alone, after a scheme, or as in `Token token="..."`; or a scheme with no token.
_ONLY_OURS = re.compile(
    rb'[ \t]*+(?:(?:[a-z][a-z-]{0,18} +)?(?:[a-z_]{1,16}=)?("?)\n\1|bearer|token|basic)?[ \t]*',
    re.IGNORECASE,
)
# A placeholder as the key id of an AWS signature, in the header or in a presigned URL.
_SIGNED_AS_OURS = re.compile(
    rb"(AWS4-[A-Z0-9-]{1,32} Credential=)?\n/[a-z0-9/-]{1,160}/aws4_request"
    rb"(?(1), ?SignedHeaders=[a-z0-9;._-]+, ?Signature=[0-9a-f]{1,160})"
)
# What services ask for as the password when the token is the user name.
_FILLER = re.compile(rb"\n|[^\n]{0,3}|x-oauth-basic|api_token", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Credential:
    """A header's or parameter's value, cut at its placeholders."""

    texts: tuple[bytes, ...]  # one more than `names`, which stand between them
    names: tuple[str, ...]
    basic: bytes  # the scheme as sent, if the rest was base64; else empty
    foreign: bool
    placeholders: tuple[bytes, ...]  # one for each of `names`


class CredentialReader:
    def __init__(self, names: Mapping[bytes, str]) -> None:
        self._names = names  # by placeholder

    @cached_property
    def _any(self) -> re.Pattern[bytes]:
        """Compiled late, since it is a good part of the time that a warm claim takes."""
        return re.compile(b"(%s)" % (b"|".join(map(re.escape, self._names)) or b"(?!)"))

    def read(self, value: bytes, declared: frozenset[str]) -> Credential:
        """Only the secrets in `declared` are named; other placeholders stay as text."""
        scheme = b""
        if not self._any.search(value) and (basic := _decode_basic(value)):
            scheme, value = basic
        marked = self._any.sub(_MARK, value)
        only_ours = _is_our_login(marked) if scheme else _ONLY_OURS.fullmatch(marked)
        only_ours = only_ours or _SIGNED_AS_OURS.fullmatch(marked)

        first, *rest = self._any.split(value)
        texts, found = [[first]], []
        for placeholder, text in zip(rest[::2], rest[1::2], strict=True):
            if self._names[placeholder] in declared:
                found.append(placeholder)
                texts.append([text])
            else:
                texts[-1] += placeholder, text
        foreign = not only_ours or _MARK in value
        names = tuple(self._names[placeholder] for placeholder in found)
        return Credential(tuple(map(b"".join, texts)), names, scheme, foreign, tuple(found))


def unescape(text: bytes) -> bytes:
    return unquote_to_bytes(text.replace(b"+", b" "))


def _decode_basic(value: bytes) -> tuple[bytes, bytes] | None:
    """RFC 7617, with the padding optional, as many servers have it."""
    if not (match := _BASIC.fullmatch(value)):
        return None
    try:
        return match[1], base64.b64decode(match[2] + b"==")
    except binascii.Error:
        return None


def _is_our_login(marked: bytes) -> bool:
    """Services take a token from either half, so the other half must not be one."""
    user, _, password = marked.partition(b":")
    if user == _MARK:
        return _FILLER.fullmatch(password) is not None
    if password == _MARK:
        return not looks_like_a_token(user)
    return not user and not password
