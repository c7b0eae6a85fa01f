"""The revocation list, as the commands read it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from broker.chains import LOCAL_ISSUER, Chain
from broker.database import explained
from broker.revocations import (
    Revocation,
    Revoked,
    list_revocations,
    open_revocations,
    paths_without_task,
)
from policies.errors import Code, Refusal


class Revocations:
    """A snapshot."""

    def __init__(self, listed: Iterable[Revocation]) -> None:
        self.all = list(listed)
        self._revoked = Revoked.of(self.all)

    @classmethod
    def of_home(cls, home: Path) -> Self:
        """Unlike a sidecar's, it is empty where nothing has run yet."""
        with explained(f"read the revocations in {home}"):
            if not (home / "revocations.db").exists():
                return cls(())
            open_revocations(home).close()  # which brings an older file up to date
            return cls(list_revocations(home))

    def paths(self, project: str, issuer: str = LOCAL_ISSUER) -> list[str]:
        return sorted(self._revoked.paths.get((issuer, project), ()))

    def covering(self, project: str, path: str, issuer: str = LOCAL_ISSUER) -> str | None:
        """The revoked path nearest the root that is `path` or an ancestor of it."""
        revoked = self.paths(project, issuer)
        return next((each for each in revoked if f"{path}/".startswith(f"{each}/")), None)

    def cause(self, chain: Chain, depth: int | None = None) -> str | None:
        """What is revoked among the first `depth` links, or all: a path, or `the link …`."""
        links = zip(chain.links, chain.paths, paths_without_task(chain), strict=True)
        for link, path, plain in list(links)[:depth]:
            for each in (path, plain):
                if each in self._revoked.paths.get((chain.issuer, chain.project), ()):
                    return each
            if link.id in self._revoked.links:
                return f"the link {link.id[:12]} of {path}"
        return None

    def refusal(self, chain: Chain, restorable: list[str]) -> Refusal | None:
        if not (cause := self.cause(chain)):
            return None
        undo = chain.issuer == LOCAL_ISSUER and cause in restorable
        hint = f"exeat revoke --undo --agent {cause}" if undo else "see `exeat revoke list`"
        return Refusal(Code.CHAIN_REVOKED, f"{cause} is revoked", hint)
