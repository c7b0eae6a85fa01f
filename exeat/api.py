"""What `import exeat` offers. It returns plain values, so that the types behind it may change."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exeat.auditing.times import Moment, span
from exeat.config import Config, load
from exeat.home import state_home

type Values = str | Sequence[str] | None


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
    secrets, push = _several(secrets), _several(push)
    if link := config.broker:
        from exeat.office.logins import client_for
        from exeat.office.remote import RemoteOffice
        from exeat.office.terms import Inquiry
        from exeat.trust import require_trusted

        require_trusted(config, state_home(), config.named)  # it says where tokens are sent
        office = RemoteOffice(client_for(link.url, link=link))
        acting = office.acting(agent, task, chain_file, key_file)[0]
        inquiry = Inquiry(acting=acting, method=method, url=url, secrets=secrets, push=push)
        if (verdict := office.check(inquiry)).decision == "ask":
            return Answer(allow=False, code="approval_required", reason="; ".join(verdict.asks))
        allow = verdict.decision == "allow"
        return Answer(allow=allow, code=verdict.code, reason=verdict.reason, hint=verdict.hint)
    identity = Identity.of(config, agent, task, chain_file, key_file)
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


def audit_rows(
    project: str | None = None,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    agent: Values = (),
    descendants: bool = True,
    task: Values = (),
    host: Values = (),
    secret: Values = (),
    decision: Values = (),
    code: Values = (),
    sandbox: Values = (),
    launched_by: Values = (),
    method: Values = (),
    path: Values = (),
) -> Iterator[dict[str, Any]]:
    """The rows of `exeat audit --format jsonl`, oldest first, of one project or of all.

    The filters are that command's. A time is text as it takes it, a date, a datetime (in UTC if it
    has no zone), a timedelta before now, or seconds since 1970. EXEAT_BROKER names a broker.
    """
    from broker.scope import Scope
    from broker.search.terms import Filter
    from exeat.auditing.local import local_log, refuse_flaws

    start, end = span(since, until)
    where = Filter(
        since=start,
        until=end,
        agent=_several(agent),
        descendants=descendants,
        task=_several(task),
        host=_several(host),
        secret=_several(secret),
        decision=_several(decision),
        code=_several(code),
        sandbox=_several(sandbox),
        launched_by=_several(launched_by),
        method=_several(method),
        path=_several(path),
    )
    if url := os.environ.get("EXEAT_BROKER"):
        from exeat.auditing.remote import RemoteLog
        from exeat.office.logins import client_for

        remote = RemoteLog(client_for(url, None, None))
        remote.refresh()
        yield from remote.rows(Scope(project), where)
        return
    with local_log(state_home()) as log:
        log.refresh()
        yield from log.rows(Scope(project), where)
        refuse_flaws(log.flaws(Scope()))


def _several(values: Values) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values or ())
