"""What pruned segments leave behind, so that the ledger can still be held against the log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched, zip_longest
from typing import Any

import orjson

from broker.proof.ranges import Ranges
from broker.proof.shelf import Account

_NAMES = ("issuer", "project", "agent")
_AMOUNTS = ("sent", "received", "unknown")
_IN_A_RECORD = 300  # of each list, which keeps a record well under the longest line
_LARGEST = 2**63 - 1


class Totals:
    """The bytes of a request go with its decision, wherever its outcome is."""

    def __init__(self) -> None:
        self.segments = Ranges()
        self.awaited: dict[str, Account] = {}  # the allows with no outcome so far
        self._accounts: defaultdict[Account, Counter[str]] = defaultdict(Counter)
        self._forfeits: dict[tuple[str, str], dict[str, Any]] = {}

    def read(self, lines: Iterable[bytes]) -> None:
        """One whole segment."""
        contexts: dict[int, Account] = {}
        decided: set[str] = set()
        for record in map(orjson.loads, lines):
            match record["type"]:
                case "context":
                    contexts.setdefault(record["context"], _account(record))
                case "decision" if record["id"] not in decided and record["context"] in contexts:
                    decided.add(record["id"])
                    if record["code"] is None:
                        self.awaited[record["id"]] = contexts[record["context"]]
                case "outcome":
                    self._settle(record)
                case "forfeit":
                    self._forfeit(record)
                case "prune":  # so that the prune records that remain always cover all
                    self._carry(record)

    def read_outcomes(self, lines: Iterable[bytes]) -> None:
        """From a later segment of the same writer."""
        for line in lines:
            if not self.awaited:
                return
            if line.startswith(b'{"type":"outcome"'):
                self._settle(orjson.loads(line))

    def absorb(self, other: "Totals") -> None:
        """What `other` still awaits is taken to be lost."""
        for members in other.records():
            self._carry(members)
        for account in other.awaited.values():
            self._accounts[account]["unknown"] += 1

    def records(self) -> Iterator[dict[str, Any]]:
        accounts = (
            dict(zip(_NAMES, account, strict=True))
            | {name: min(amounts[name], _LARGEST) for name in _AMOUNTS}
            for account, amounts in sorted(self._accounts.items())
        )
        lists: tuple[Iterable[object], ...] = self.segments, accounts, self._forfeits.values()
        for parts in zip_longest(*(batched(each, _IN_A_RECORD) for each in lists), fillvalue=()):
            yield dict(zip(("segments", "accounts", "forfeits"), parts, strict=True))

    def _settle(self, outcome: dict[str, Any]) -> None:
        if account := self.awaited.pop(outcome["id"], None):
            amounts = self._accounts[account]
            amounts["sent"] += outcome["sent"]
            amounts["received"] += outcome["received"]

    def _forfeit(self, record: dict[str, Any]) -> None:
        members = {name: value for name, value in record.items() if name not in ("type", "hash")}
        self._forfeits.setdefault((record["lease"], record["meter"]), members)

    def _carry(self, members: dict[str, Any]) -> None:
        self.segments.update(members["segments"])
        for account in members["accounts"]:
            self._accounts[_account(account)].update({name: account[name] for name in _AMOUNTS})
        for forfeit in members["forfeits"]:
            self._forfeit(forfeit)


def _account(record: dict[str, Any]) -> Account:
    return record["issuer"], record["project"], record["agent"]
