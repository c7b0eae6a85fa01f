"""How far a chain file is trusted. See `docs/profiles.md`.

A link can only mark itself unverified. Whether its key is confirmed is worked out here, from what
the issuer signed and the configuration says, so no holder can sign its way up.
"""

from collections.abc import Iterable, Mapping

from broker.chains import LOCAL_ISSUER, Chain
from broker.config import AgentConfig, lineage
from broker.issuers import IssuerConfig
from broker.keyfiles import parse_public_keys


def is_confirmed(
    chain: Chain,
    agents: Mapping[str, AgentConfig],
    issuers: Mapping[str, IssuerConfig],
    confirmed_keys: Iterable[str],
) -> bool:
    assigned = chain.assigned.split("/")
    if chain.issuer == LOCAL_ISSUER:  # an agent may have been marked or moved since the signing
        above = {each for name in assigned if name in agents for each in lineage(agents, name)}
        if any(agents[name].trust != "verified" for name in above):
            return False
    elif issuers[chain.issuer].trust != "verified":
        return False
    below = chain.links[len(assigned) :]
    if below and below[0].task:
        below = below[1:]
    # The keys so far never left `exeat delegate --agent`, so the operator chose the next one.
    passed_on = below[1:]
    if not passed_on:
        return True
    listed = [key for text in confirmed_keys for key in parse_public_keys(text.encode(), "a key")]
    return all(link.holder in listed for link in passed_on)
