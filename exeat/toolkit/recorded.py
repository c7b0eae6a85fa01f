"""The journal as the policy met it: who asked, the very question, and the policy's answer.

Records stream past in the order in which they are stored, so memory does not grow with the log.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import orjson

from broker import keys
from broker.audit import Record, journal_records
from broker.chains import LOCAL_ISSUER
from broker.config import delegations, lineage
from exeat.config import Config
from policies.errors import Code, ExeatError, Refusal
from policies.grants import Grant
from policies.hosts import Endpoint, is_address
from policies.paths import readings
from policies.questions import TUNNELS, Call, Intent, Question, RefUpdate, Subject
from sidecar.gate import git
from sidecar.gate.parse import Request
from sidecar.gate.phases import DESK_HOST

MAX_AWAITED = 2048  # allowed requests held back until their outcomes name an address
MAX_DELEGATES = 50_000  # paths remembered; past this, any unknown link is taken for a delegate's

type Answer = Literal["allow", "ask", "deny"]
type Links = tuple[tuple[str, Grant], ...]

_TYPES = ("segment", "context", "decision", "outcome", "count", "gap", "delegate")
_ASKED = (Code.APPROVAL_DENIED, Code.APPROVAL_TIMEOUT, Code.APPROVAL_REQUIRED)
_DENIED = (
    *(Code.NOT_ALLOWED, Code.DENIED_BY_RULE, Code.DENIED_BY_ORG, Code.TUNNEL_NOT_ALLOWED),
    *(Code.PLACEHOLDER_MISUSE, Code.FOREIGN_CREDENTIAL, Code.UNSAFE_FOR_SECRET),
)
_DENIED_IF_JUDGED = (Code.AMBIGUOUS_PATH, Code.UNINSPECTABLE_BODY)  # the parser has these too


@dataclass(frozen=True, slots=True)
class Scope:
    """Which records a tool is about."""

    project: str
    agent: str | None = None
    """A name or a path. It covers the agent's descendants."""
    since: float = 0

    def covers(self, context: Record) -> bool:
        path = f"/{context['agent']}/"
        return context["project"] == self.project and (not self.agent or f"/{self.agent}/" in path)


@dataclass(frozen=True, slots=True, eq=False)
class Asker:
    """A sandbox's chain, as it was."""

    subject: Subject
    local: bool  # minted from a configuration on this machine
    configured: int  # how many of its first links came from that configuration
    task_at: int | None
    revision: str

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.subject.links]

    def links_under(self, config: Config) -> tuple[Links, int]:
        """The chain that `config` would give it, and how many links that defines.

        The chain is empty if the agent is gone. A delegate keeps the link that it was given.
        """
        if not self.local:
            return self.subject.links, 0
        names, links = self.names, []
        if self.configured and names[self.configured - 1] in config.agents:
            # It may have moved to another parent.
            links = [each[:2] for each in delegations(config.agents, names[self.configured - 1])]
        if not links:
            return (), 0
        defined = len(links)
        for at, (name, grant) in enumerate(self.subject.links[self.configured :], self.configured):
            path = [*(each for each, _ in links), name]
            if at == self.task_at:  # a task has no rights of its own: it copies its agent's
                above = links[-1][1]
                grant = Grant(allow=above.allow, secrets=above.secrets, budget=grant.budget)
            elif name in config.agents and lineage(config.agents, name) == path:
                grant, defined = config.agents[name].grant(links[-1][1].allow), len(path)
            links.append((name, grant))
        return tuple(links), defined


@dataclass(slots=True)
class Recorded:
    asker: Asker
    id: str
    time: float
    question: Question
    answer: Answer
    code: str | None
    clipped: bool
    address: str = ""  # that was dialled


class Recording:
    """Iterate for the requests that the policy judged. `skipped` then counts the rest."""

    def __init__(self, home: Path, scope: Scope) -> None:
        self._home, self._scope = home, scope
        self._contexts: dict[int, Record] = {}
        self._awaited: OrderedDict[str, Recorded] = OrderedDict()
        self._delegates: set[str] = set()
        self._last: OrderedDict[int, Asker] = OrderedDict()
        self.skipped: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Recorded]:
        for record in journal_records(self._home, *_TYPES):
            try:
                ready = self._take(record)
            except (LookupError, TypeError, ValueError, AttributeError):
                reason = f"a {record['type']} record in {self._home} is damaged"
                raise ExeatError(reason, "run exeat audit verify") from None
            if ready:
                yield ready
        while self._awaited:
            yield self._awaited.popitem(last=False)[1]

    def _take(self, record: Record) -> Recorded | None:
        match record["type"]:
            case "segment":
                self._contexts.clear()
                self._last.clear()
            case "context" if self._scope.covers(record):
                self._contexts[record["context"]] = record
            case "delegate":
                self._note_delegate(record["agent"])
            case "decision" if record["host"] == DESK_HOST:
                if given := (record["detail"] or {}).get("delegated"):
                    self._note_delegate(given["agent"])
            case "decision" if self._wanted(record):
                return self._decision(record)
            case "outcome" if request := self._awaited.pop(record["id"], None):
                if record.get("code") == Code.ADDRESS_NOT_ALLOWED and record["refused"]:
                    request.answer, request.code = "deny", record["code"]
                request.address = record["address"] if is_address(record["address"]) else ""
                return request
            case "count" if self._wanted(record):
                self.skipped["came too fast to be recorded, except as a count"] += record["count"]
            case "gap" if record["time"] >= self._scope.since:
                lost = record["refusals"] + record["others"]
                self.skipped["could not be written to the journal, for any agent"] += lost
        return None

    def _wanted(self, record: Record) -> bool:
        return record["context"] in self._contexts and record["time"] >= self._scope.since

    def _decision(self, record: Record) -> Recorded | None:
        code, detail = record["code"], record["detail"] or {}
        clipped = bool(record.get("clipped"))
        if not (answer := _answer(code, detail)):
            self.skipped[f"ended in {code}, with no verdict of the policy on record"] += 1
            return None
        try:
            question = _question(record, detail)
        except (Refusal, TypeError):
            if not clipped:
                raise ValueError from None
            self.skipped["had too much clipped from the record"] += 1
            return None
        asker = self._asker(record["context"])
        request = Recorded(asker, record["id"], record["time"], question, answer, code, clipped)
        if code:
            return request
        self._awaited[request.id] = request
        return self._awaited.popitem(last=False)[1] if len(self._awaited) > MAX_AWAITED else None

    def _note_delegate(self, path: str) -> None:
        if len(self._delegates) < MAX_DELEGATES:
            self._delegates.add(path)

    def _asker(self, number: int) -> Asker:
        if number not in self._last:
            self._last[number] = self._read_context(self._contexts[number])
            if len(self._last) > 256:
                self._last.popitem(last=False)
        return self._last[number]

    def _read_context(self, context: Record) -> Asker:
        """Each link was verified before it was recorded, and nothing here lets a request out."""
        claims = [orjson.loads(keys.decode(token.split(".")[1])) for token in context["links"]]
        links = tuple((each["sub"], _grant(orjson.dumps(each["grant"]))) for each in claims)
        shared = ("project", "trust", "task", "sandbox", "runtime", "launched_by")
        subject = Subject(links, **{key: context[key] for key in shared})
        # A configuration's links are minted together, and a delegation leaves a record.
        configured = 1
        for link in claims[1:]:
            known = subject.path(configured) in self._delegates
            delegated = known or len(self._delegates) >= MAX_DELEGATES
            if delegated or link.get("task") or link["iat"] != claims[0]["iat"]:
                break
            configured += 1
        task_at = next((at for at, link in enumerate(claims) if link.get("task")), None)
        local = context["issuer"] == LOCAL_ISSUER
        return Asker(subject, local, configured, task_at, context["policy_revision"])


@lru_cache(maxsize=64)
def _grant(claims: bytes) -> Grant:
    return Grant.model_validate(orjson.loads(claims))


def _answer(code: str | None, detail: Record) -> Answer | None:
    """What the policy said, whatever became of the request afterwards."""
    judged = "rules" in detail
    if code in _DENIED or (judged and code in _DENIED_IF_JUDGED):
        return "deny"
    if code and not judged:
        return None
    return "ask" if code in _ASKED or "approval" in detail or "asks" in detail else "allow"


def _question(record: Record, detail: Record) -> Question:
    """The reverse of `sidecar.gate.judging.detail_of`."""
    protocol, endpoint = record["protocol"], Endpoint(record["host"], record["port"])
    if protocol in TUNNELS:
        return Question(protocol, *endpoint)
    methods = tuple(detail.get("methods") or (record["method"],))
    paths = tuple(detail.get("paths") or readings(record["path"]))
    request = Request(protocol, endpoint, methods, record["path"], paths, None, [], None)
    request.git = git.recognise(request)
    if request.git and (step := detail.get("git")):
        refs = None if step["refs"] is None else tuple(RefUpdate(**ref) for ref in step["refs"])
        request.git = request.git._replace(service=step["service"], updates=refs)
    if "calls" in detail or (record["code"] == Code.UNINSPECTABLE_BODY and not request.git):
        calls = tuple(Call(**call) for call in detail.get("calls", ()))
        request.intent = Intent(tuple(dict.fromkeys(call.kind for call in calls)), calls)
    secrets = detail.get("placeholders") or [secret[0] for secret in record["secrets"]]
    return request.question(tuple(secrets), bool(detail.get("foreign")))
