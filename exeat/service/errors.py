"""What the service answers when it says no. A client raises the same error again."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from policies.errors import Code, ExeatError, Refusal


class ServiceError(ExeatError):
    status: ClassVar[int] = 500
    code: ClassVar[str] = "failed"


class BadRequest(ServiceError):
    status, code = 400, "bad_request"


class Unauthenticated(ServiceError):
    status, code = 401, "unauthenticated"


class Forbidden(ServiceError):
    status, code = 403, "forbidden"


class NotFound(ServiceError):
    status, code = 404, "not_found"


class Conflict(ServiceError):
    status, code = 409, "conflict"


class TooLarge(ServiceError):
    status, code = 413, "too_large"


class TooMany(ServiceError):
    status, code = 429, "too_many"


class Unavailable(ServiceError):
    """Trying again may help. A client raises it too, for a service that it can't reach."""

    status, code = 503, "unavailable"


def to_wire(error: ExeatError) -> tuple[int, dict[str, Any]]:
    """A status and a body. A plain `ExeatError` is taken for the caller's to put right."""
    body: dict[str, Any] = {"reason": error.reason, "hint": error.hint}
    if isinstance(error, Refusal):
        wait = {} if error.retry_after is None else {"retry_after": error.retry_after}
        return error.code.status, {"code": error.code.value} | body | wait
    kind = type(error) if isinstance(error, ServiceError) else BadRequest
    return kind.status, {"code": kind.code} | body


def from_wire(status: int, body: object) -> ExeatError:
    """`body` is the reply's JSON, or None. It may have come from a load balancer."""
    if not (isinstance(body, Mapping) and isinstance(body.get("reason"), str)):
        kind = Unavailable if status >= 500 else ServiceError
        return kind(f"the answer was {status}, and not from exeat", "check the URL")
    code, reason, hint = str(body.get("code")), body["reason"], str(body.get("hint", ""))
    with suppress(ValueError):
        wait = body.get("retry_after")
        return Refusal(Code(code), reason, hint, retry_after=wait if type(wait) is int else None)
    kinds = {kind.code: kind for kind in ServiceError.__subclasses__()}
    return kinds.get(code, ServiceError)(reason, hint)
