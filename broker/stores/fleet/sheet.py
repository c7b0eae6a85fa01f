"""The cells of one root account that a transaction needs, and the ledger's rules over them.

No cell grows with the number of leases or accounts: an account's cell for a window has the sum
of the open blocks below it. The layout is in `docs/stores.md`.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import orjson

from broker.leases import UNCAPPED, Cap, Lease, Payer, Renewal, paths_to, periods
from broker.reckoning import Reckoner
from broker.stores.vetting import KEEP_CLOSED, Tenure

KEEP_HOURS = 35 * 86400  # seconds for which an hour's usage is kept
USED, GRANTED, WARNED, HELD = range(4)
KINDS = {len("2026-03-01T14"): "hour", len("2026-03-01"): "day", len("2026-03"): "month"}

type Cell = dict[str, Any]


def root_of(issuer: str, project: str, path: str) -> str:
    return orjson.dumps([issuer, project, path.partition("/")[0]]).decode()


def usage_field(path: str, window: str) -> str:
    return f"{KINDS.get(len(window), 'total')} {path} {window}"


def usage_fields(path: str, hour: str) -> list[str]:
    """All that a lease is charged to."""
    windows = periods(hour).items()
    return [f"{per} {each} {window}" for each in paths_to(path) for per, window in windows]


def fields_for(renewal: Renewal) -> Iterator[str]:
    yield f"lease {renewal.lease}"
    yield from usage_fields(renewal.payer.path, renewal.hour)
    yield from (f"account {path}" for path, _ in renewal.payer.budgets)


def leases_in(lease_id: str, cell: Cell) -> list[Lease]:
    meters = cell.get("meters", {}).items()
    return [Lease(lease_id, meter, *cell["tenure"][:4], *state) for meter, state in meters]


def tags_of(field: str, cell: Cell) -> tuple[str | None, float | None]:
    """What PostgreSQL finds a cell by: the writer that holds it open, and when it may go."""
    if field.startswith("hour "):
        hour = datetime.fromisoformat(field.rpartition(" ")[2]).replace(tzinfo=UTC)
        return None, hour.timestamp() + KEEP_HOURS
    if field.startswith("lease "):
        tenure = Tenure(*cell["tenure"])
        is_over = tenure.closed and not cell["meters"]
        return (None, tenure.closed + KEEP_CLOSED) if is_over else (tenure.writer, None)
    return None, None


class Sheet(Reckoner):
    """A cell that was not loaded is a `KeyError`, and never a zero."""

    def __init__(self) -> None:
        self.cells: dict[str, Cell] = {}
        self._charged: dict[tuple[str, str], list[Cell]] = {}

    def counts(self, cap: Cap, window: str) -> tuple[int, int]:
        figures = self._figures(cap, window)
        return figures[USED], figures[GRANTED]

    def reserved(self, cap: Cap, hour: str | None, but: str = "") -> int:
        window = "total" if hour is None else periods(hour)[cap.per]
        held = self._figures(cap, window)[HELD]
        own = self.lease(but, cap.meter) if but else None
        if own and (window == "total" or own.hour.startswith(window)):
            held -= own.ceiling - own.spent
        return held

    def charge(self, lease: Lease, amount: int) -> None:
        self._add(lease, USED, amount)

    def warn(self, cap: Cap, window: str) -> bool:
        figures = self._figures(cap, window)
        first, figures[WARNED] = not figures[WARNED], 1
        return first

    def top_up(self, path: str, meter: str, window: str, amount: int) -> None:
        figures = self.cells[usage_field(path, window)].setdefault(meter, [0, 0, 0, 0])
        figures[GRANTED] = min(figures[GRANTED] + amount, UNCAPPED)

    def tenure(self, lease_id: str) -> Tenure | None:
        cell = self.cells[f"lease {lease_id}"]
        return Tenure(*cell["tenure"]) if cell else None

    def set_tenure(self, lease_id: str, tenure: Tenure) -> None:
        cell = self.cells[f"lease {lease_id}"]
        cell["tenure"] = list(tenure)
        cell.setdefault("meters", {})

    def lease(self, lease_id: str, meter: str) -> Lease | None:
        cell = self.cells[f"lease {lease_id}"]
        state = cell.get("meters", {}).get(meter)
        return Lease(lease_id, meter, *cell["tenure"][:4], *state) if state else None

    def keep(self, lease: Lease) -> None:
        self.drop(lease)
        cell = self.cells[f"lease {lease.id}"]
        cell.setdefault("tenure", [*lease[2:6], 0, 0])
        cell.setdefault("meters", {})[lease.meter] = list(lease[6:])
        self._add(lease, HELD, lease.ceiling - lease.spent)

    def drop(self, lease: Lease) -> None:
        if old := self.lease(lease.id, lease.meter):
            self._add(old, HELD, old.spent - old.ceiling)
            del self.cells[f"lease {lease.id}"]["meters"][lease.meter]

    def level(self, cap: Cap) -> tuple[float, float] | None:
        bucket = self.cells[f"account {cap.path}"].get("buckets", {}).get(cap.meter)
        return (bucket[0], bucket[1]) if bucket else None

    def set_level(self, cap: Cap, level: float, now: float) -> None:
        self.cells[f"account {cap.path}"].setdefault("buckets", {})[cap.meter] = [level, now]

    def note_budgets(self, payer: Payer) -> None:
        for path, budget in payer.budgets:
            self.cells[f"account {path}"]["budget"] = budget and budget.model_dump_json(
                exclude_none=True
            )

    def _figures(self, cap: Cap, window: str) -> list[int]:
        figures: list[int] = self.cells[usage_field(cap.path, window)].get(cap.meter, [0, 0, 0, 0])
        return figures

    def _add(self, lease: Lease, figure: int, amount: int) -> None:
        if not amount:
            return
        if (key := (lease.path, lease.hour)) not in self._charged:
            self._charged[key] = [self.cells[field] for field in usage_fields(*key)]
        for cell in self._charged[key]:
            figures = cell.setdefault(lease.meter, [0, 0, 0, 0])
            figures[figure] = max(0, min(figures[figure] + amount, UNCAPPED))
