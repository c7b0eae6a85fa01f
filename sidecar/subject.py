"""A verified chain, as the policy sees it."""

from broker.chains import Chain
from policies.questions import Subject


def subject_of(
    chain: Chain, sandbox: str = "", runtime: str = "", launched_by: str = ""
) -> Subject:
    return Subject(
        links=tuple((link.name, link.grant) for link in chain.links),
        project=chain.project,
        trust=chain.trust,
        task=chain.task,
        sandbox=sandbox,
        runtime=runtime,
        launched_by=launched_by,
    )
