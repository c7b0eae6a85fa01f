"""What a broker is asked, and what it answers, for long work on its log."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from broker.proof.archive import Archive
from broker.proof.config import Retention
from broker.proof.report import Progress, Report
from broker.proof.retention import Awaited, Tidied, by_nobody, tidy
from policies.model import Model
from policies.units import MAX_DURATION

_Age = Annotated[int, Field(ge=0, le=MAX_DURATION)]


class PruneOrder(Model):
    """Ages are in seconds. One that is left out is the configuration's."""

    v: Literal[1] = 1
    older_than: _Age | None = None
    compress_after: _Age | None = None
    dry_run: bool = False

    def carry_out(
        self,
        archive: Archive,
        rules: Retention,
        by: str,
        progress: Progress,
        awaited: Awaited = by_nobody,
    ) -> Tidied:
        keep = rules.keep if self.older_than is None else self.older_than
        after = rules.compress_after if self.compress_after is None else self.compress_after
        return tidy(
            archive,
            keep=keep,
            compress_after=after,
            by=by,
            dry_run=self.dry_run,
            progress=progress,
            awaited=awaited,
        )


class Step(BaseModel):
    """A line of the reply. The last has the result, and those before say how far it has come."""

    done: int = 0
    total: int = 0
    report: Report | None = None
    tidied: Tidied | None = None
