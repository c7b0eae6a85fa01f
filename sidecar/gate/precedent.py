"""A connection's last request, so that an exact repeat, such as a poll, is not worked out anew.

Only pure work is spared: parsing, finding placeholders and swapping. The chain's expiry and
revocation, the secrets' values, the budget, the record and DNS are dealt with afresh.
"""

from dataclasses import dataclass

from sidecar.caller import Standing
from sidecar.gate.judging import Allowed
from sidecar.gate.messages import Outgoing, RequestHead
from tokenizer.secret import Secret


@dataclass(slots=True)
class Precedent:
    head: RequestHead
    allowed: Allowed
    secrets: dict[str, Secret]
    outgoing: Outgoing  # with those very values in it

    def covers(self, head: RequestHead, standing: Standing) -> bool:
        """The policy's cache says how long its answer holds, and keeps none that read a body."""
        allowed, before = self.allowed, self.head
        return (
            head.target == before.target
            and head.headers == before.headers
            and head.method == before.method
            and head.streamed == before.streamed
            and standing is allowed.standing
            and standing.judge.cached(allowed.question) is allowed.decision
        )
