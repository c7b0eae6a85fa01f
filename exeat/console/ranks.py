"""The overview's rankings, all from one reading of the log."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter

from broker.scope import Scope
from broker.search.log import Log
from broker.search.terms import MEASURES, Filter, Row

MAX_GROUPS = 20_000  # with more, the log is asked again for each ranking


class Ranks:
    def __init__(self, log: Log, scope: Scope, where: Filter) -> None:
        self._log, self._scope, self._where = log, scope, where
        self._groups = log.totals(scope, where, ["agent", "host", "code"], limit=MAX_GROUPS + 1)

    def top(self, keys: Sequence[str], measure: str, limit: int) -> list[Row]:
        """Those with the most of `measure`, and with some."""
        if len(self._groups) > MAX_GROUPS:
            rows = self._log.totals(self._scope, self._where, keys, sort=measure, limit=limit)
        else:
            rows = nlargest(limit, self._summed(keys), key=itemgetter(measure))
        return [row for row in rows if row[measure]]

    def _summed(self, keys: Sequence[str]) -> list[Row]:
        alike: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for group in self._groups:
            alike[tuple(group[key] for key in keys)].append(group)
        return [
            dict(zip(keys, values, strict=True))
            | {name: sum(group[name] for group in groups) for name in MEASURES}
            for values, groups in alike.items()
        ]
