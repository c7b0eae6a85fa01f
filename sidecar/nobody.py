"""Who answers for a listener that has no agent: a chain that grants nothing and has expired."""

from functools import cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.chains import Chain, sign_link, verify_chain
from policies.grants import Grant

ISSUER = "-"  # not a name that an issuer can be given
NAME = "unbound"


@cache
def nobody(project: str) -> Chain:
    """It is there so that refusals have a record. Its key is thrown away, and trusted nowhere."""
    key = Ed25519PrivateKey.generate()
    link = sign_link(
        key,
        name=NAME,
        grant=Grant(),
        holder=key.public_key(),
        issued_at=0,
        expires_at=1,
        issuer=ISSUER,
        project=project,
        unverified=True,
    )
    return verify_chain([link], {ISSUER: [key.public_key()]}, 0)


def is_nobody(chain: Chain) -> bool:
    return chain.issuer == ISSUER
