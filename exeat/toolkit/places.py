"""Where in `exeat.yaml` an agent or a rule is written."""

from pathlib import Path
from typing import NamedTuple

from exeat.config import Config, document
from exeat.config.model import DEFAULT_FILE, ConfigFile
from exeat.toolkit.sources import shown


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Places:
    def __init__(self, config: Config) -> None:
        self._file = shown(config.named or DEFAULT_FILE)
        self._root, _ = document.read(self._file.read_bytes())
        self.written = ConfigFile.model_validate(self._root.value)
        """As in the file, before capabilities became rules."""

    def of(self, *steps: str | int) -> Place:
        return Place(self._file, self._root.locate(steps)[0])

    def own(self, agent: str, kind: str) -> int:
        """How many of an agent's allow, deny or ask rules it spells out. Those come first."""
        rules = getattr(self.written.agents[agent], kind)
        return 0 if rules == "inherit" else len(rules)

    def of_rule(self, agent: str, kind: str, index: int) -> Place:
        written = self.written.agents[agent]
        if index < self.own(agent, kind):
            return self.of("agents", agent, kind, index)
        inherited = getattr(written, kind) == "inherit" and not written.capabilities
        return self.of("agents", agent, kind if inherited else "capabilities")
