"""Events in the Open Cybersecurity Schema Framework. `docs/collectors.md` has the mapping."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from exeat import __version__
from exeat.outlets.events import Event, microseconds

VERSION = "1.6.0"

type _Object = dict[str, Any]
type _Row = Mapping[str, Any]

_CLASSES = {
    2004: ("Detection Finding", "Findings"),
    4001: ("Network Activity", "Network Activity"),
    4002: ("HTTP Activity", "Network Activity"),
    6003: ("API Activity", "Application Activity"),
}
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH")
_SEVERITIES = ("Unknown", "Informational", "Low", "Medium", "High")
_STATUSES = {"complete": (1, "Success"), "failed": (2, "Failure"), "refused": (2, "Failure")}
_CONNECTIONS = {"refused": (5, "Refuse"), "failed": (4, "Fail"), "complete": (6, "Traffic")}
_REFUSED_KINDS = ("placeholder_misuse", "foreign_credential", "refusal_burst")
_STATISTICAL = ("refusal_burst", "new_host", "large_upload")
_UNMAPPED = (
    *("task", "issuer", "trust", "runtime", "isolation", "profile", "outcome", "query", "secrets"),
    *("secret_versions", "scrubbed", "approver", "approval_id", "detail"),
)


def to_ocsf(event: Event) -> _Object:
    make = {"requests": _request, "acts": _act, "findings": _finding}[event.kind]
    made = make(event)
    made["message"] = event.message
    made["metadata"] = _given(
        version=VERSION,
        product={"name": "exeat", "vendor_name": "exeat", "version": __version__},
        profiles=["host", "security_control"],  # `actor` is the host profile's
        uid=event.id,
        correlation_uid=event.row.get("decision_id"),
        log_name=event.kind,
        tenant_uid=event.row["project"],
    )
    return _given(**made)


def _request(event: Event) -> _Object:
    row = event.row
    method, allowed = row["method"], row["decision"] == "allow"
    if row["protocol"] in ("http", "https") and method:
        known = method in _METHODS
        activity = (_METHODS.index(method) + 1, method.title()) if known else (99, method)
        url = _given(scheme=row["protocol"], hostname=row["host"], port=row["port"])
        own = _head(4002, activity) | {
            "http_request": _given(
                http_method=method if known else None, url=url | {"path": row["path"]}
            ),
            "http_response": _given(code=row["status"]),
        }
    else:
        own = _head(4001, _CONNECTIONS.get(row["outcome"], (1, "Open")))
        own["app_name"] = row["protocol"]
    time, lasted = _time(row["time"]), row["duration_ms"]
    status = _STATUSES.get(row["outcome"], (0, "Unknown"))
    return {
        **own,
        **_severity("Informational" if allowed else "Low"),
        **_control(allowed),
        "time": time,
        "duration": None if lasted is None else max(0, round(lasted)),
        "count": row["count"],
        "status_id": status[0],
        "status": status[1],
        "status_code": row["code"],
        "actor": _given(
            app_name=row["agent"] or "-",
            user=_given(name=row["launched_by"]),
            session=_given(uid=row["chain"], issuer=row["issuer"]),
        ),
        "src_endpoint": _given(name=row["agent"] or "-", uid=row["sandbox"]),
        "dst_endpoint": _destination(row),
        "traffic": _given(bytes_out=row["bytes_sent"], bytes_in=row["bytes_received"]),
        "policy": _given(name="exeat", version=row["policy_revision"]),
        "unmapped": _given(**{name: row[name] for name in _UNMAPPED}),
    }


def _act(event: Event) -> _Object:
    row = event.row
    return {
        **_head(6003, (99, row["act"] or "Other")),
        **_severity("Informational"),
        "time": _time(row["time"]),
        "status_id": 1,
        "status": "Success",
        "actor": {"user": {"name": row["by"]}} if row["by"] else {"app_name": "exeat"},
        "api": {"operation": row["act"], "service": {"name": "exeat"}},
        "src_endpoint": _given(svc_name="exeat", name=row["sidecar"]),
        "resources": [{"type": "agent", "name": row["agent"]}] if row["agent"] else None,
        "unmapped": _given(id=row["id"], issuer=row["issuer"], detail=row["detail"]),
    }


def _finding(event: Event) -> _Object:
    row = event.row
    kind, first, last = row["kind"], _time(row["time"]), _time(row["last"])
    analytic = (3, "Statistical") if kind in _STATISTICAL else (1, "Rule")
    observed = {"action_id": 3, "action": "Observed", "disposition_id": 15}
    return {
        **_head(2004, (1, "Create")),
        **_severity(row["severity"].title()),
        **(_control(False) if kind in _REFUSED_KINDS else observed | {"disposition": "Detected"}),
        "time": last,
        "count": row["count"],
        "is_alert": True,
        "status_id": 1,
        "status": "New",
        "finding_info": {
            "uid": event.finding_id,
            "title": kind,
            "desc": row["summary"],
            "types": [kind],
            "analytic": {"name": kind, "type_id": analytic[0], "type": analytic[1]},
            "first_seen_time": first,
            "last_seen_time": last,
            "related_events": [{"uid": each} for each in row["decision_ids"]],
        },
        "evidences": [
            _given(
                actor={"app_name": row["agent"] or "-"}, dst_endpoint=_given(hostname=row["host"])
            )
        ],
    }


def _head(class_uid: int, activity: tuple[int, str]) -> _Object:
    name, category = _CLASSES[class_uid]
    number, called = activity
    return {
        "category_uid": class_uid // 1000,
        "category_name": category,
        "class_uid": class_uid,
        "class_name": name,
        "activity_id": number,
        "activity_name": called,
        "type_uid": class_uid * 100 + number,
        "type_name": f"{name}: {'Other' if number == 99 else called}",
    }


def _severity(name: str) -> _Object:
    return {"severity_id": _SEVERITIES.index(name), "severity": name}


def _control(allowed: bool) -> _Object:
    if allowed:
        return {"action_id": 1, "action": "Allowed", "disposition_id": 1, "disposition": "Allowed"}
    return {"action_id": 2, "action": "Denied", "disposition_id": 2, "disposition": "Blocked"}


def _destination(row: _Row) -> _Object | None:
    try:
        ip = str(ipaddress.ip_address(row["address"].partition("%")[0]))
    except ValueError:
        ip = None
    return _given(hostname=row["host"], ip=ip, port=row["port"]) if row["host"] or ip else None


def _time(text: str) -> int:
    return microseconds(text) // 1000


def _given(**members: Any) -> _Object:
    """OCSF has no null: what is not known is left out."""
    return {name: value for name, value in members.items() if value not in (None, "", {}, [])}
