"""The books and the configuration, as one caller sees them."""

from dataclasses import dataclass, replace
from pathlib import Path

from broker.accounts import Account
from broker.chains import LOCAL_ISSUER
from broker.scope import Scope
from exeat.config import Config
from exeat.config.model import default_project
from exeat.office.books import Books
from exeat.revoked import Revocations


@dataclass(frozen=True, slots=True)
class View:
    books: Books
    home: Path
    config: Config | None
    """Only while it is about that project."""
    scope: Scope
    by: str

    @property
    def project(self) -> str:
        """For what can't be about all projects."""
        own = self.config.project if self.config else None
        return self.scope.project or own or default_project(Path.cwd())

    @property
    def unlimited(self) -> bool:
        return self.scope.roots is None

    @property
    def agents(self) -> dict[str, str]:
        """The configured ones that it covers: paths by name."""
        config = self.config
        paths = {name: config.agent_path(name) for name in config.agents} if config else {}
        return {name: path for name, path in paths.items() if self.covers(LOCAL_ISSUER, path)}

    def about(self, project: str | None) -> "View":
        if project is None:
            return self
        own = self.config if self.config and self.config.project == project else None
        roots = self.scope.roots if self.scope.project in (None, project) else frozenset()
        return replace(self, config=own, scope=Scope(project, roots))

    def covers(self, issuer: str, path: str) -> bool:
        return self.scope.covers(issuer, self.project, path)

    def accounts(self) -> list[Account]:
        """With the configured agents that have not run yet."""
        if self.config is None or self.scope.project:
            return self.books.accounts(self.scope, self.config.agents if self.config else None)
        others = (it for it in self.books.accounts(self.scope, None) if it.project != self.project)
        return [*self.about(self.project).accounts(), *others]

    def revocations(self) -> Revocations:
        """All of them, since one outside the scope may cut off an agent within it."""
        return Revocations(self.books.revocations())
