"""The one family of errors. Every code here has a line in `docs/refusals.md`."""

from enum import StrEnum
from typing import Self


class ExeatError(Exception):
    """Something a person can put right. `reason` is the cause and `hint` the fix."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.reason} ({self.hint})" if self.hint else self.reason


class Code(StrEnum):
    """Why a request was refused or cut off, and the HTTP status that says whose fault it was."""

    status: int

    def __new__(cls, value: str, status: int = 0) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.status = status
        return member

    # The request is malformed or can be read in two ways.
    MALFORMED_REQUEST = "malformed_request", 400
    HEADERS_TOO_LARGE = "headers_too_large", 400
    BAD_HOST = "bad_host", 400
    HOST_MISMATCH = "host_mismatch", 400
    AMBIGUOUS_PATH = "ambiguous_path", 400
    UNINSPECTABLE_BODY = "uninspectable_body", 400
    SEALED_TOKEN_REFUSED = "sealed_token_refused", 400
    CLIENT_TLS_FAILED = "client_tls_failed", 400
    CLIENT_CLOSED = "client_closed", 400

    # Policy says no.
    NOT_ALLOWED = "not_allowed", 403
    DENIED_BY_RULE = "denied_by_rule", 403
    DENIED_BY_ORG = "denied_by_org", 403
    APPROVAL_REQUIRED = "approval_required", 403
    APPROVAL_DENIED = "approval_denied", 403
    APPROVAL_TIMEOUT = "approval_timeout", 403
    DELEGATION_REFUSED = "delegation_refused", 403
    ADDRESS_NOT_ALLOWED = "address_not_allowed", 403
    SELF_DIAL = "self_dial", 403
    TUNNEL_NOT_ALLOWED = "tunnel_not_allowed", 403
    CHAIN_INVALID = "chain_invalid", 403
    CHAIN_EXPIRED = "chain_expired", 403
    CHAIN_REVOKED = "chain_revoked", 403
    PLACEHOLDER_MISUSE = "placeholder_misuse", 403
    FOREIGN_CREDENTIAL = "foreign_credential", 403
    UNSAFE_FOR_SECRET = "unsafe_for_secret", 403
    NOT_BOUND = "not_bound", 403
    PROXY_AUTH_REQUIRED = "proxy_auth_required", 407

    # Budgets and limits.
    BUDGET_SPENT = "budget_spent", 402
    BUDGET_RESERVED = "budget_reserved", 429
    RATE_LIMITED = "rate_limited", 429
    TOO_MANY_CONNECTIONS = "too_many_connections", 429

    # The upstream failed.
    DNS_FAILED = "dns_failed", 502
    UPSTREAM_UNREACHABLE = "upstream_unreachable", 502
    UPSTREAM_TLS_FAILED = "upstream_tls_failed", 502
    UPSTREAM_PROTOCOL = "upstream_protocol", 502
    UPSTREAM_LOGIN_FAILED = "upstream_login_failed", 502
    SEALED_TOKEN_INVALID = "sealed_token_invalid", 502
    UPSTREAM_CLOSED = "upstream_closed", 502
    UNSCANNABLE_REPLY = "unscannable_reply", 502
    SECRET_ECHOED = "secret_echoed", 502
    UPSTREAM_TIMEOUT = "upstream_timeout", 504

    # The gate could not decide.
    POLICY_FAILED = "policy_failed", 503
    POLICY_TIMEOUT = "policy_timeout", 503
    SECRET_UNAVAILABLE = "secret_unavailable", 503
    VAULT_UNREACHABLE = "vault_unreachable", 503
    VAULT_TIMEOUT = "vault_timeout", 503
    VAULT_SEALED = "vault_sealed", 503
    BROKER_UNREACHABLE = "broker_unreachable", 503
    LEDGER_FAILED = "ledger_failed", 503
    APPROVALS_FAILED = "approvals_failed", 503
    JOURNAL_FAILED = "journal_failed", 503
    DISK_FULL = "disk_full", 503
    SHUTTING_DOWN = "shutting_down", 503
    INTERNAL_ERROR = "internal_error", 503


class Refusal(ExeatError):
    """A request may not leave, or may not go on. The agent reads `reason` and `hint`."""

    def __init__(
        self, code: Code, reason: str, hint: str = "", *, retry_after: int | None = None
    ) -> None:
        super().__init__(reason, hint)
        self.code = code
        self.retry_after = retry_after
        self.decision_id = ""  # set by the gate once the refusal is recorded
