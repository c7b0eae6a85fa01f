"""Log records in OTLP's JSON encoding, and what a collector answers to them."""

import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from exeat import __version__
from exeat.outlets.events import Event, microseconds

_INFO, _WARN, _ERROR = (9, "INFO"), (13, "WARN"), (17, "ERROR")
_FINDINGS = {"low": _INFO, "medium": _WARN, "high": _ERROR}
# OpenTelemetry's semantic conventions. Any other field is `exeat.` and its own name.
_CONVENTIONS = {
    "method": "http.request.method",
    "status": "http.response.status_code",
    "host": "server.address",
    "port": "server.port",
    "path": "url.path",
    "address": "network.peer.address",
}
_LATEST = 2**63 - 1  # nanoseconds. A sidecar's clock may say anything


def log_record(event: Event) -> bytes:
    row = event.row
    if event.kind == "findings":
        severity = _FINDINGS[row["severity"]]
    else:
        severity = _WARN if row.get("code") else _INFO
    fields = {
        _CONVENTIONS.get(name, f"exeat.{name}"): value
        for name, value in row.items()
        if name != "time" and value not in (None, "", [], {})
    }
    return orjson.dumps(
        {
            "timeUnixNano": str(min(microseconds(row["time"]) * 1000, _LATEST)),
            "observedTimeUnixNano": str(time.time_ns()),
            "severityNumber": severity[0],
            "severityText": severity[1],
            "eventName": f"exeat.{event.kind.removesuffix('s')}",
            "body": {"stringValue": event.message},
            "attributes": _attributes({"log.record.uid": event.id} | fields),
        }
    )


def export_request(records: Sequence[bytes]) -> bytes:
    about = {"service.name": "exeat", "service.version": __version__}
    resource = {"attributes": _attributes(about | {"host.name": socket.gethostname()})}
    logs = {
        "scope": {"name": "exeat.audit", "version": "1"},
        "logRecords": list(map(orjson.Fragment, records)),
    }
    return orjson.dumps({"resourceLogs": [{"resource": resource, "scopeLogs": [logs]}]})


def partial_success(reply: bytes) -> tuple[int, str]:
    """How many records a 200 rejected, and its reason or warning."""
    try:
        partial = orjson.loads(reply)["partialSuccess"]
        rejected = int(partial.get("rejectedLogRecords") or 0)  # as a number or as text
        return rejected, str(partial.get("errorMessage") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        return 0, ""


def _attributes(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": name, "value": _value(value)} for name, value in fields.items()]


def _value(value: Any) -> dict[str, Any]:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list() if all(isinstance(item, str) for item in value):
            return {"arrayValue": {"values": list(map(_value, value))}}
    # As text, so that an agent can't choose keys or depth.
    return {"stringValue": orjson.dumps(value).decode()}
