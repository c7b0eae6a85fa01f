"""What `import exeat` offers. It returns plain values, so that the types behind it may change."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from broker import audit
from exeat.config import Config, load
from exeat.home import state_home

AUDIT_FIELDS = tuple(field.name for field in fields(audit.AuditRow))


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """True when the request would be allowed. Otherwise it holds what the agent would be told."""

    allow: bool
    code: str | None = None
    reason: str = ""
    hint: str = ""

    def __bool__(self) -> bool:
        return self.allow


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read `./exeat.yaml` or `path`. Of the result, `path`, `project` and `warnings` are public."""
    return load(path)


def check(
    config: Config,
    agent: str | None,
    method: str,
    url: str,
    *,
    task: str | None = None,
    secrets: Sequence[str] = (),
    push: Sequence[str] = (),
    chain: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
) -> Answer:
    """What `exeat check` answers, for `agent` or a `chain` file. No request is sent or recorded."""
    from exeat.identity import Identity
    from exeat.inquiry import judge

    chain_file, key_file = (None if each is None else Path(each) for each in (chain, key))
    identity = Identity.of(config, agent, task, chain_file, key_file)
    secrets, push = ([each] if isinstance(each, str) else each for each in (secrets, push))
    with ThreadPoolExecutor(1) as thread:  # the caller's own thread may be running an event loop
        asked = thread.submit(
            judge, config, state_home(), identity, method, url, secrets=secrets, push=push
        )
    if refusal := asked.result().refusal:
        return Answer(
            allow=False, code=refusal.code.value, reason=refusal.reason, hint=refusal.hint
        )
    if asks := asked.result().asks:
        return Answer(allow=False, code="approval_required", reason="; ".join(asks))
    return Answer(allow=True)


def audit_rows(project: str | None = None) -> Iterator[dict[str, Any]]:
    """The rows of `exeat audit --format jsonl`, oldest first, of one project or of all."""
    for row in audit.audit_rows(state_home(), project):
        values = ((name, getattr(row, name)) for name in AUDIT_FIELDS)
        yield {name: list(value) if isinstance(value, tuple) else value for name, value in values}
