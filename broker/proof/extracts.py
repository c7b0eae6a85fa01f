"""Some agents' records, picked out of segments that hold others' too.

A record's hash covers all before it, so an extract can't be held against the heads. Whoever has the
whole log checks it while picking, and signs what was picked.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from broker.proof.keyring import PublicKeys
from broker.proof.shelf import Entry
from broker.records import Position, extend
from broker.scope import Scope


class Extract:
    def __init__(self, scope: Scope, keys: PublicKeys) -> None:
        self._scope = scope
        self._keys = keys
        self._awaited: set[str] = set()  # the allows whose outcomes have not come yet
        self._sound = self._last = 0

    def about(self) -> dict[str, object]:
        roots = self._scope.roots
        return {"project": self._scope.project, "roots": None if roots is None else sorted(roots)}

    def lines(self, entry: Entry, stored: Iterable[bytes]) -> Iterator[bytes]:
        """The segment's header comes first, if any follow: contexts are numbered within one."""
        self._last = entry.number
        if (head := self._keys.head(entry.token, entry.number)) is None:
            return
        end, header, contexts = Position(), [], dict[int, bool]()
        for line in stored:
            if (after := extend(end, line)) is None:
                return
            end = after
            try:
                picked = self._picks(orjson.loads(line), contexts)
            except (ValueError, KeyError, TypeError):
                return
            if end.records == 1:
                header.append(line)
            elif picked:
                yield from (*header, line)
                header.clear()
        self._sound += head.state == "pruned" or end == head.position

    def broken(self, registered: int) -> int:
        return max(registered, self._last) - self._sound

    def _picks(self, record: dict[str, Any], contexts: dict[int, bool]) -> bool:
        match record["type"]:
            case "context":
                covered = self._covers(record)
                return contexts.setdefault(record["context"], covered) and covered
            case "decision" | "count":
                picked = contexts.get(record["context"], False)
                if picked and record["code"] is None:
                    self._awaited.add(record["id"])
                return picked
            case "outcome":
                picked = record["id"] in self._awaited
                self._awaited.discard(record["id"])
                return picked
        return self._covers(record)

    def _covers(self, record: dict[str, Any]) -> bool:
        match record:
            case {"issuer": str(issuer), "project": str(project), "agent": str(agent)}:
                return self._scope.covers(issuer, project, agent)
        return False
