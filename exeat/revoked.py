"""The revocation list, as the commands read it."""

from pathlib import Path

from broker.database import explained
from broker.minting import LOCAL_ISSUER
from broker.revocations import read_revocations


class Revocations:
    """A snapshot. Unlike a sidecar's, it is empty where nothing has run yet."""

    def __init__(self, home: Path) -> None:
        with explained(f"read the revocations in {home}"):
            self._revoked = read_revocations(home) if (home / "revocations.db").exists() else {}

    def paths(self, project: str, issuer: str = LOCAL_ISSUER) -> list[str]:
        return sorted(path.removesuffix("/") for path in self._revoked.get((issuer, project), ()))

    def covering(self, project: str, path: str, issuer: str = LOCAL_ISSUER) -> str | None:
        """The revoked path nearest the root that is `path` or an ancestor of it."""
        revoked = self.paths(project, issuer)
        return next((each for each in revoked if f"{path}/".startswith(f"{each}/")), None)
