"""A request, an act or a finding on its way out, with what every format says of it."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from exeat.outlets.config import Kind

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Event(NamedTuple):
    kind: Kind
    row: Mapping[str, Any]

    @property
    def id(self) -> str:
        """The same each time that it is sent, and unlike any of another log."""
        row = self.row
        if self.kind == "requests":
            # Its real outcome may follow, and must not be taken for a duplicate.
            unsettled = row["outcome"] in ("open", "unknown")
            return (
                f"{row['decision_id']}.{row['outcome']}" if unsettled else f"{row['decision_id']}"
            )
        if self.kind == "acts":
            return "act-" + sha256(orjson.dumps(row)).hexdigest()[:32]
        return f"{self.finding_id}.{row['count']}"

    @property
    def finding_id(self) -> str:
        return f"{self.row['kind']}-{self.row['decision_ids'][0]}"

    @property
    def message(self) -> str:
        row = self.row
        if self.kind == "findings":
            return f"{row['agent']}: {row['summary']}"
        if self.kind == "acts":
            return " ".join(
                filter(None, (row["act"], row["agent"], row["by"] and f"by {row['by']}"))
            )
        port = f":{row['port']}" if row["port"] else ""
        asked = f"{row['method'] or row['protocol']} {row['host']}{port}{row['path']}".strip()
        result = row["code"] or row["status"] or row["outcome"]
        return f"{row['agent']}: {row['decision']} {asked or row['count']} ({result})"


def microseconds(time: str) -> int:
    return (datetime.fromisoformat(time) - _EPOCH) // timedelta(microseconds=1)
