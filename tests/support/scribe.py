"""Writes any records into an archive, as a sidecar's that nothing has vetted.

scribe = Scribe(archive)
scribe.request("lead/reviewer", host="api.test", sent=100)
"""

import secrets
from itertools import count

import orjson

from broker.audit import CONTEXT
from broker.heads import Head
from broker.records import Position, seal

NOON = 1_772_366_400.0  # 2026-03-01 12:00 UTC, a Sunday


class Scribe:
    def __init__(self, archive, writer=None, sidecar="edge"):
        self.archive, self.sidecar = archive, sidecar
        self.writer = writer or secrets.token_hex(8)
        self.now = NOON
        self._ids, self._entry, self._held = count(1), None, None
        self.roll()

    def roll(self):
        if self._entry:
            self.close()
        with self.archive.shelf.editing(self.writer) as edit:
            self._entry = self.archive.register(edit, self.writer, self.sidecar, 1)
        self._head = Head(self._entry.number, self.writer, "open", Position(), self.sidecar, 1)
        self._contexts = {}
        self.write({"type": "segment", "time": self.now, "v": 1})

    def close(self, state="closed"):
        self._advance(self._head._replace(state=state))

    def __enter__(self):
        """All that is written inside is stored at once."""
        self._held = []
        return self

    def __exit__(self, *_):
        held, self._held = self._held, None
        self.write(*held)

    def write(self, *records):
        if self._held is not None:
            self._held += records
            return
        bodies = [each if isinstance(each, bytes) else orjson.dumps(each) for each in records]
        data, end = seal(bodies, self._head.position)
        self._advance(self._head._replace(position=end), data)

    def context(self, agent="lead", **members):
        usual = {"project": "acme", "issuer": "local", "task": None, "sandbox": "box"}
        record = dict.fromkeys(CONTEXT, "") | usual | members | {"agent": agent}
        if (key := orjson.dumps(record)) not in self._contexts:
            self._contexts[key] = len(self._contexts) + 1
            self.write(
                {"type": "context", "time": self.now, "context": self._contexts[key]} | record
            )
        return self._contexts[key]

    def decision(self, agent="lead", **members):
        who = {name: members.pop(name) for name in CONTEXT if name in members}
        self.now += 0.001
        record = {
            "type": "decision",
            "time": self.now,
            "id": f"{self.writer}-{next(self._ids)}",
            "context": self.context(agent, **who),
            "code": None,
            "protocol": "https",
            "method": "GET",
            "host": "api.test",
            "port": 443,
            "path": "/",
            "query": [],
            "secrets": [],
            "detail": None,
            **members,
        }
        self.write(record)
        return record["id"]

    def outcome(self, decision_id, **members):
        usual = {"status": 200, "sent": 100, "received": 1000, "address": "192.0.2.1"}
        self.write({"type": "outcome", "time": self.now, "id": decision_id} | usual | members)

    def request(self, agent="lead", sent=100, **members):
        decision_id = self.decision(agent, **members)
        if not members.get("code"):
            self.outcome(decision_id, sent=sent)
        return decision_id

    def _advance(self, head, data=b""):
        with self.archive.shelf.editing(self.writer) as edit:
            self._entry = self.archive.advance(edit, self._entry, head, data)
        self._head = head
