"""Revoked paths and links: kept in SQLite, changed from the command line, read by every sidecar."""

import sqlite3
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from re import fullmatch
from typing import Literal, Self

from broker.acts import record_act
from broker.approvals import end_approvals
from broker.chains import LOCAL_ISSUER, Chain
from broker.database import connect, explained, open_database, transaction
from broker.home import private_folder
from policies.errors import ExeatError
from policies.model import NAME_PATTERN

MIGRATIONS = (
    """
    CREATE TABLE revocations (
        issuer TEXT, project TEXT, kind TEXT, subject TEXT, time REAL NOT NULL,
        PRIMARY KEY (issuer, project, kind, subject)) WITHOUT ROWID
    """,
    # A sidecar from before this step would pass over a revoked link. Now it refuses the file.
    """
    ALTER TABLE revocations ADD COLUMN agent TEXT NOT NULL DEFAULT '';
    ALTER TABLE revocations ADD COLUMN revoked_by TEXT NOT NULL DEFAULT '';
    UPDATE revocations SET agent = subject
    """,
)
_ROW = "(issuer, project, kind, subject) = (?, ?, 'path', ?)"


@dataclass(frozen=True, slots=True)
class Revocation:
    issuer: str
    project: str
    kind: Literal["path", "link"]
    subject: str  # the path, or the link's id
    agent: str  # the path; of a link, only a label, and empty if it was not known
    time: float
    by: str

    @classmethod
    def of_path(cls, issuer: str, project: str, path: str, now: float, by: str) -> Self:
        if not all(fullmatch(NAME_PATTERN, name) for name in path.split("/")):
            raise ExeatError(f"{path[:80]!r} is not an agent's path", "write it like lead/reviewer")
        return cls(issuer, project, "path", path, path, now, by)

    @classmethod
    def of_link(cls, issuer: str, project: str, link: str, agent: str, now: float, by: str) -> Self:
        if not fullmatch("[0-9a-f]{64}", link):
            raise ExeatError(f"{link[:80]!r} is not a link's id", "`exeat chain show` prints them")
        return cls(issuer, project, "link", link, agent, now, by)

    def members(self) -> dict[str, str]:
        """Of its record."""
        about = {"issuer": self.issuer, "project": self.project, "agent": self.agent, "by": self.by}
        return about | ({"link": self.subject} if self.kind == "link" else {})


@dataclass(frozen=True, slots=True)
class Revoked:
    """The list, arranged for the gate to ask on every request."""

    paths: Mapping[tuple[str, str], frozenset[str]]  # by issuer and project
    links: frozenset[str]

    @classmethod
    def of(cls, revocations: Iterable[Revocation]) -> "Revoked":
        paths: dict[tuple[str, str], set[str]] = {}
        links = set()
        for each in revocations:
            if each.kind == "link":
                links.add(each.subject)
            else:
                paths.setdefault((each.issuer, each.project), set()).add(each.subject)
        return cls({key: frozenset(value) for key, value in paths.items()}, frozenset(links))

    def __bool__(self) -> bool:
        return bool(self.paths or self.links)

    def covers(self, chain: Chain) -> bool:
        paths = self.paths.get((chain.issuer, chain.project))
        if paths and not paths.isdisjoint(chain.paths):
            return True
        if paths and chain.task and not paths.isdisjoint(paths_without_task(chain)):
            return True
        return bool(self.links) and not self.links.isdisjoint([link.id for link in chain.links])


def paths_without_task(chain: Chain) -> list[str]:
    """For each link. A lead that has a task starts `lead/reviewer` as `lead/PROJ-1/reviewer`."""
    names: list[str] = []
    paths = []
    for link in chain.links:
        names += [] if link.task else [link.name]
        paths.append("/".join(names))
    return paths


def open_revocations(home: Path) -> sqlite3.Connection:
    # Without a write-ahead log a reader creates no file, so a full disk can't hide a revocation.
    return open_database(private_folder(home) / "revocations.db", MIGRATIONS, journal_mode="DELETE")


def list_revocations(home: Path) -> list[Revocation]:
    """Opens the file anew, so that one that has gone is an error and never an empty list."""
    with closing(connect(home / "revocations.db", len(MIGRATIONS))) as db:
        rows = db.execute(
            "SELECT issuer, project, kind, subject, agent, time, revoked_by"
            " FROM revocations ORDER BY time"
        )
        return [Revocation(*row) for row in rows]


def read_revocations(home: Path) -> Revoked:
    return Revoked.of(list_revocations(home))


def revoke(home: Path, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
    """Cut off `path` and all below it. Returns False if it was revoked already."""
    return _revoke(home, Revocation.of_path(issuer, project, path, time.time(), by))


def revoke_link(
    home: Path, project: str, link: str, *, by: str, issuer: str = "", agent: str = ""
) -> bool:
    """Cut off every chain that has this link, for good. All but the id is only a label."""
    return _revoke(home, Revocation.of_link(issuer, project, link, agent, time.time(), by))


def unrevoke(home: Path, project: str, path: str, *, by: str, issuer: str = LOCAL_ISSUER) -> bool:
    """Undo `revoke` of exactly this path. Returns False if there was nothing to undo."""
    row = issuer, project, path
    with explained(f"restore {path} in {home}"), closing(open_revocations(home)) as db:
        if not db.execute(f"SELECT 1 FROM revocations WHERE {_ROW}", row).fetchall():
            return False
        end_approvals(home, issuer, project, path=path)  # or they would come back with it
        # First, so that no access goes unrecorded.
        record_act(
            home, "unrevoke", {"issuer": issuer, "project": project, "agent": path, "by": by}
        )
        db.execute(f"DELETE FROM revocations WHERE {_ROW}", row)
    return True


def add_revocation(home: Path, new: Revocation) -> bool:
    """Only stores it. Returns False if it was there already."""
    with closing(open_revocations(home)) as db, transaction(db):
        added = db.execute(
            "INSERT OR IGNORE INTO revocations"
            " (issuer, project, kind, subject, agent, time, revoked_by) VALUES (?,?,?,?,?,?,?)",
            (new.issuer, new.project, new.kind, new.subject, new.agent, new.time, new.by),
        )
        return bool(added.rowcount)


def _revoke(home: Path, new: Revocation) -> bool:
    with explained(f"revoke {new.subject} in {home}"):
        added = add_revocation(home, new)
    if added:  # recorded afterwards, since a broken journal must not keep an agent running
        with explained(f"record that {new.subject} is now revoked"):
            record_act(home, "revoke", new.members())
        end_approvals(home, new.issuer, new.project, **{new.kind: new.subject})
    return added
