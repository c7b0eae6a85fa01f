"""Which agents somebody may see or act on. Every store that lists takes one."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scope:
    project: str | None = None  # None: every project
    roots: frozenset[tuple[str, str]] | None = None
    """Each an issuer and a path, with all below it; an empty path is all of that issuer's.

    None is every agent, and what concerns no agent too. An empty set is nothing.
    """

    def covers(self, issuer: str, project: str, path: str) -> bool:
        if self.project not in (None, project):
            return False
        return self.roots is None or any(
            issuer == its and (not root or f"{path}/".startswith(f"{root}/"))
            for its, root in self.roots
        )
