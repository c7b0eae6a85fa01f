"""How a store says no. Each is a `Refusal`, so it can be passed on to an agent as it is."""

from policies.errors import Code, Refusal


class Unavailable(Refusal):
    """A store can't be reached or failed. What was asked may or may not have been done."""

    def __init__(self, store: str, cause: str, code: Code = Code.LEDGER_FAILED) -> None:
        super().__init__(code, f"{store} failed: {cause}", "try again shortly", retry_after=1)


class Lapsed(Refusal):
    """The writer is unknown, has left or was given up. Its leases are settled for good."""

    def __init__(self) -> None:
        reason = "the broker no longer counts this sidecar as running"
        super().__init__(Code.LEDGER_FAILED, reason, "try again once it has registered anew")


class BadClaim(Refusal):
    """A renewal that no sound sidecar waits on. Nothing of it was applied."""

    def __init__(self, why: str) -> None:
        super().__init__(Code.LEDGER_FAILED, f"the ledger refused a renewal: {why}")
