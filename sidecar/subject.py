"""A verified chain, as the policy sees it."""

from broker.chains import Chain
from policies.questions import Subject


def subject_of(
    chain: Chain,
    sandbox: str = "",
    runtime: str = "",
    launched_by: str = "",
    isolation: str = "none",
) -> Subject:
    return Subject(
        links=tuple((link.name, link.grant) for link in chain.links),
        project=chain.project,
        issuer=chain.issuer,
        trust=chain.trust,
        task=chain.task,
        sandbox=sandbox,
        runtime=runtime,
        isolation=isolation,
        launched_by=launched_by,
    )
