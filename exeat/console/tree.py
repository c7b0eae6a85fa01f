"""The delegation tree: accounts, revocations and configured rights, put together by path."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from broker.chains import LOCAL_ISSUER
from broker.revocations import Revocation
from exeat.office.interface import Office
from exeat.office.terms import Acting, Row, Standing
from policies.budgets import METERS, format_amount

type Key = tuple[str, str, str]  # project, issuer and path


@dataclass(frozen=True, slots=True)
class Gauge:
    used: str
    limit: str | None
    share: float
    state: str  # ok, low or spent


@dataclass(slots=True)
class Node:
    project: str
    issuer: str
    path: str
    account: Standing | None = None
    revocation: Revocation | None = None
    """Of this very path."""
    rights: Row | None = None
    """Of a configured agent."""
    children: list["Node"] = field(default_factory=list)

    @property
    def revoked(self) -> bool:
        return bool(self.revocation or (self.account and self.account.revoked))

    @property
    def gauges(self) -> Iterator[Gauge]:
        """For bytes, and for each other meter that has a cap."""
        if not self.account:
            return
        for meter in METERS:
            it = self.account.balance(meter)
            if it.limit is not None:
                low = "low" if meter in self.account.warnings else "ok"
                share = min(100, 100 * it.used / it.limit) if it.limit else 100
                used, limit = (format_amount(meter, each) for each in (it.used, it.limit))
                yield Gauge(used, limit, share, low if it.left else "spent")
            elif meter == "bytes":
                yield Gauge(format_amount(meter, it.used), None, 0, "ok")


def nodes_of(office: Office, *, configured: bool) -> dict[Key, Node]:
    """All that the office shows, each parent before its children and its own project first."""
    nodes: dict[Key, Node] = {}

    def node(*key: str) -> Node:
        project, issuer, path = key
        return nodes.setdefault((project, issuer, path), Node(project, issuer, path))

    # Only a listing of the configuration's project has today's limits, and agents yet to run.
    for account in (*office.accounts(None), *office.accounts(office.project)):
        node(account.project, account.issuer, account.agent).account = account
    for revocation in office.revocations(None):
        if revocation.kind == "path":
            node(revocation.project, revocation.issuer, revocation.agent).revocation = revocation
    for row in office.chains(Acting()) if configured else ():
        if found := nodes.get((row["project"], LOCAL_ISSUER, row["agent"])):
            found.rights = row

    def order(key: Key) -> tuple[object, ...]:
        return key[0] != office.project, key[0], key[1] != LOCAL_ISSUER, key[1], key[2].split("/")

    return {key: nodes[key] for key in sorted(nodes, key=order)}


def forest(nodes: dict[Key, Node]) -> dict[tuple[str, str], list[Node]]:
    """The roots, by project and issuer. One whose parent is not among `nodes` is a root."""
    roots: dict[tuple[str, str], list[Node]] = {}
    for (project, issuer, path), node in nodes.items():
        parent = nodes.get((project, issuer, path.rpartition("/")[0]))
        (parent.children if parent else roots.setdefault((project, issuer), [])).append(node)
    return roots
