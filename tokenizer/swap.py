"""Putting real secrets where `Placeholders.find` found their placeholders."""

from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import quote_from_bytes

from policies.errors import Code, Refusal
from tokenizer.credentials import Credential
from tokenizer.finder import Found, Header
from tokenizer.scrub import Scrubber
from tokenizer.secret import Secret


def swap(
    found: Found,
    secrets: Mapping[str, Secret],
    headers: list[Header],
    query: bytes,
    scrubber: Scrubber,
) -> tuple[list[Header], bytes]:
    """The headers and query to send. The originals are left as they were, for the audit log.

    The scrubber derives each form used here from the value alone, so nothing that an agent sends
    adds to what it must remember.
    """
    if found.misused:  # the gate refuses these first; a secret's binding does not rest on that
        raise Refusal(Code.PLACEHOLDER_MISUSE, f"secret {found.misused[0]} is not for this host")
    for name in found.secrets:
        scrubber.learn(secrets[name])
    places = found.headers
    headers = [(h[0], _fill(places[h], found, secrets)) if h in places else h for h in headers]
    if found.parameters:
        query = b"&".join(_fill_parameter(pair, found, secrets) for pair in query.split(b"&"))
    return headers, query


def _fill(credential: Credential, found: Found, secrets: Mapping[str, Secret]) -> bytes:
    texts = credential.texts
    value = texts[0]
    for index, name in enumerate(credential.names, 1):
        minted = found.minted.get(credential.placeholders[index - 1])
        value += (minted.secret if minted else secrets[name]).reveal() + texts[index]
    return credential.basic + b64encode(value) if credential.basic else value


def _fill_parameter(pair: bytes, found: Found, secrets: Mapping[str, Secret]) -> bytes:
    if pair not in found.parameters:
        return pair
    value = quote_from_bytes(_fill(found.parameters[pair], found, secrets), safe="")
    return pair.partition(b"=")[0] + b"=" + value.encode()
