"""Journals made by hand, as a sidecar would ship them, and ways to meddle with an archive."""

import base64
import json
import secrets
import sqlite3
from contextlib import closing

import orjson

from broker.proof.intake import receive
from broker.proof.shipment import Shipment
from broker.records import Position, seal

NOW = 1_772_366_400.0


def link(name):
    return "e30." + base64.urlsafe_b64encode(json.dumps({"sub": name}).encode()).decode() + ".x"


def context(agent="lead", number=1, **more):
    texts = ("chain", "trust", "sandbox", "launched_by", "policy_revision", "runtime", "isolation")
    return {
        "type": "context",
        "time": NOW,
        "context": number,
        "issuer": "local",
        "project": "test",
        "agent": agent,
        "task": None,
        "profile": "",
        **dict.fromkeys(texts, "x"),
        "links": [link(name) for name in agent.split("/")],
        **more,
    }


class Pen:
    """One writer. `write` chains records and keeps them, and `ship` sends what is new."""

    def __init__(self, archive, sidecar="ci", agents=("lead",), writer=None):
        self.archive, self.sidecar = archive, sidecar
        self.writer = writer or secrets.token_hex(8)
        self.part = self._ids = 0
        for agent in agents:
            archive.entitle(sidecar, "local", "test", agent)
        self._start()

    def write(self, *records):
        bodies = [each if isinstance(each, bytes) else orjson.dumps(each) for each in records]
        data, self.position = seal(bodies, self.position)
        self.data += data
        return self

    def decision(self, path="/", **more):
        self._ids += 1
        return {
            "type": "decision",
            "time": NOW,
            "id": f"{self.writer}-{self._ids}",
            "context": 1,
            "code": None,
            "protocol": "https",
            "method": "GET",
            "host": "api.test",
            "port": 443,
            "path": path,
            "query": [],
            "secrets": [["key", "env:K", 1]],
            "detail": None,
            **more,
        }

    def outcome(self, decision, **more):
        ending = {"status": 200, "sent": 10, "received": 100, "address": "", **more}
        return {"type": "outcome", "time": NOW, "id": decision["id"]} | ending

    def requests(self, *paths, agent="lead", number=1):
        self.write(context(agent, number))
        for path in paths:
            decision = self.decision(path, context=number)
            self.write(decision, self.outcome(decision))
        return self

    def shipment(self, offset=None, end=None):
        offset = self.sent if offset is None else offset
        lines = self.data[offset:].decode()
        return Shipment(writer=self.writer, part=self.part, offset=offset, lines=lines, end=end)

    def ship(self, end=None):
        receipt = receive(self.archive, self.sidecar, self.shipment(end=end))
        self.sent = len(self.data)
        if end == "rolled":
            self._start()
        return receipt

    def _start(self):
        self.part, self.data, self.sent, self.position = self.part + 1, b"", 0, Position()
        header = {"type": "segment", "time": NOW, "v": 1}
        self.write(header | {"number": self.part, "writer": self.writer})


def stored(archive, *types):
    records = (orjson.loads(line) for each in archive.segments() for line in archive.lines(each))
    return [record for record in records if not types or record["type"] in types]


def paths(archive):
    return [record["path"] for record in stored(archive, "decision")]


def kinds(findings):
    return [(finding.kind, finding.record) for finding in findings]


class Meddler:
    """Whoever can write to the files or the database."""

    def __init__(self, archive, home, postgres):
        self._archive, self._home, self._postgres = archive, home, postgres

    def change(self, number, change):
        entry = self._archive.segment(number)
        data = change(b"" if entry.state == "pruned" else b"".join(self._archive.shelf.read(entry)))
        self._archive.shelf.discard(entry)
        if not self._postgres:
            (self._home / "journal" / entry.name).write_bytes(data)
        elif data:
            self._sql("INSERT INTO journal_chunks VALUES (?,0,?,false,?)", number, len(data), data)

    def set_head(self, number, token):
        self._sql("UPDATE {heads} SET token = ? WHERE number = ?", token, number)

    def remove_head(self, number):
        self._sql("DELETE FROM {heads} WHERE number = ?", number)

    def roll_back_to(self, count):
        for entry in list(self._archive.segments(count)):
            self._archive.shelf.discard(entry)
            self.remove_head(entry.number)
        counter = "journal_count SET segments = ?"
        in_sqlite = "sqlite_sequence SET seq = ? WHERE name = 'heads'"
        self._sql(f"UPDATE {counter if self._postgres else in_sqlite}", count)

    def _sql(self, statement, *values):
        if self._postgres:
            with self._postgres.connection() as db:
                db.execute(statement.format(heads="journal_heads").replace("?", "%s"), values)
        else:
            with closing(sqlite3.connect(self._home / "heads.db")) as db, db:
                db.execute(statement.format(heads="heads"), values)
