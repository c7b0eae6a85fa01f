"""The links that this machine's journal has seen, so that a revocation can name one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from broker import keys
from broker.audit import journal_records
from broker.chains import link_id


class Sighting(NamedTuple):
    issuer: str
    path: str
    link: str
    task: bool  # whether this is the link that --task added


def sightings(home: Path, project: str) -> Iterator[Sighting]:
    """Reads the whole journal, so ask the configuration and the ledger first."""
    seen = set()
    for record in journal_records(home, "context", "delegate"):
        if record.get("project") != project or "links" not in record:
            continue
        names = record["agent"].split("/")
        for depth, token in enumerate(record["links"], start=1):
            if (link := link_id(token)) not in seen:
                seen.add(link)
                task = bool(record.get("task")) and _is_task(token)
                yield Sighting(record["issuer"], "/".join(names[:depth]), link, task)


def _is_task(token: str) -> bool:
    """The link was verified before it was recorded."""
    return json.loads(keys.decode(token.split(".")[1])).get("task") is True
