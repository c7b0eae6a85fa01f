"""What tokens look like, and random strings that look the same."""

import re
import secrets
import uuid

from tokenizer.config import ALPHABETS, Shape, least_length
from tokenizer.secret import Secret

MIN_IMITATED = 20  # a shorter value may be a password, whose length and alphabet help a guesser

# Only these are ever copied from a real value. They are documented, and the same for everyone.
_PUBLIC_PREFIX = re.compile(
    rb"gh[pousr]_|github_pat_|gl(?:pat|dt|rt|ptt|cbt)-"  # GitHub, GitLab
    rb"|sk-(?:ant-(?:(?:api|admin|oat)0[0-9]-)?|proj-|svcacct-|admin-|or-v1-)?"  # model providers
    rb"|hf_|gsk_|xai-|pplx-|r8_|AIza|ya29\."
    rb"|xox[abeprs]-|xapp-|[spr]k_(?:live|test)_|whsec_"  # Slack, Stripe
    rb"|npm_|pypi-|dckr_pat_|hv[sb]\.|AKIA|ASIA|dop_v1_|SG\.|lin_api_|ntn_|shpat_|ATATT"
)
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_LONG_RUN = re.compile(rb"[A-Za-z0-9]{20}")


def invent(shape: Shape) -> str:
    alphabet = ALPHABETS[shape.alphabet]
    count = shape.length - len(shape.prefix)
    number, characters = secrets.randbelow(len(alphabet) ** count), []  # one call to the kernel
    for _ in range(count):
        number, index = divmod(number, len(alphabet))
        characters.append(alphabet[index])
    return shape.prefix + "".join(characters)


def imitate(secret: Secret) -> str:
    """A random string with the value's public prefix, its length and its kind of alphabet."""
    value = secret.reveal()
    if len(value) < MIN_IMITATED:
        return invent(Shape())
    if _UUID.fullmatch(value):
        return str(uuid.uuid4())
    prefix = match[0].decode() if (match := _PUBLIC_PREFIX.match(value)) else ""
    used = set(re.sub(r"[^A-Za-z0-9]", "", value.decode().removeprefix(prefix)))
    alphabet = next(name for name, characters in ALPHABETS.items() if used <= set(characters))
    length = max(len(value), least_length(prefix, alphabet))
    return invent(Shape(prefix=prefix, length=length, alphabet=alphabet))


def has_token_prefix(text: bytes) -> bool:
    return len(text) >= MIN_IMITATED and _PUBLIC_PREFIX.match(text) is not None


def looks_like_a_token(text: bytes) -> bool:
    """A guess, for text that is normally a name."""
    return has_token_prefix(text) or _LONG_RUN.search(text) is not None
