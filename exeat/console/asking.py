"""The filters that a page's URL holds."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from broker.scope import Scope
from broker.search.terms import Filter
from exeat.auditing.times import span
from exeat.config.access import Role
from exeat.service.principal import NOTHING, Principal

ALL_TIME = "all"

Texts = Annotated[
    list[str], AfterValidator(lambda texts: [text.strip() for text in texts if text.strip()])
]
"""A form sends its empty fields too."""


class Window(BaseModel):
    # A misspelt filter must not vanish, and leave an answer to another question.
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)
    usual: ClassVar[str] = ALL_TIME

    since: Annotated[str, Field(max_length=100)] = ""
    until: Annotated[str, Field(max_length=100)] = ""
    project: str = ""

    @property
    def start(self) -> str:
        """`since` as it applies."""
        return self.since or (ALL_TIME if self.until else self.usual)

    @property
    def filter(self) -> Filter:
        since, until = span(None if self.start == ALL_TIME else self.start, self.until or None)
        lists = {name: tuple(value) for name, value in self.narrowing.items()}
        return Filter(since=since, until=until, **lists)  # type: ignore[arg-type]

    @property
    def narrowing(self) -> dict[str, list[str]]:
        """The log's filters that are given, apart from time."""
        return {name: value for name, value in self if name in Filter.__slots__ and _some(value)}

    def scope(self, who: Principal) -> Scope:
        own = who.scope(Role.AUDITOR)
        if not self.project:
            return own
        covered = own.project in (None, self.project)
        return replace(own, project=self.project) if covered else NOTHING


class Requests(Window):
    agent: Texts = []
    host: Texts = []
    path: Texts = []
    decision: Texts = []
    code: Texts = []
    secret: Texts = []
    method: Texts = []
    launched_by: Texts = []
    task: Texts = []
    sandbox: Texts = []


def _some(value: object) -> bool:
    return isinstance(value, list) and bool(value)
