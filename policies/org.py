"""A team's own Rego, in `package exeat.org`. It runs apart from ours, and only narrows."""

from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import orjson

from policies.errors import Code, Refusal
from policies.layout import rego_data
from policies.paths import folded
from policies.questions import TUNNELS, Decision, Kind, Question, Subject
from policies.reads import Reads, input_fields

if TYPE_CHECKING:
    from policies.bundles import Bundle

MAX_MESSAGES = 8
MAX_MESSAGE = 500

_RULES = ("deny", "ask")
_USUAL_PATHS: dict[Kind, str] = {"graphql": "graphql", "rpc": "mcp"}  # by their last segment
_HIDDEN_BY_TUNNELS = ("method", "path", "git", "graphql", "rpc")


class Answers(NamedTuple):
    rules: list[dict[str, Any]]
    """The value of `data.exeat.org`, for each input."""
    detail: dict[str, Any] | None = None


class Evaluator(Protocol):
    reads_clock: bool
    cacheable: bool

    async def answer(self, documents: list[dict[str, Any]], now: float | None) -> Answers: ...


class Asker:
    """A subject, with its part of each input worked out once and only if needed."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @cached_property
    def brief(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "version": 1,
            "agent": {
                "name": subject.path().rpartition("/")[2],
                "path": subject.path(),
                "project": subject.project,
                "issuer": subject.issuer,
                "trust": subject.trust,
                "task": subject.task,
            },
            "sandbox": {
                "id": subject.sandbox,
                "runtime": subject.runtime,
                "isolation": subject.isolation,
                "launched_by": subject.launched_by,
            },
        }

    @cached_property
    def whole(self) -> dict[str, Any]:
        chain = [
            {"name": name, "path": self.subject.path(index), "grant": grant.model_dump(mode="json")}
            for index, (name, grant) in enumerate(self.subject.links)
        ]
        return self.brief | {"chain": chain}

    @cached_property
    def laid_out(self) -> dict[str, Any]:
        """For the built-in Rego, where that runs on a server."""
        return rego_data(grant for _, grant in self.subject.links)


class OrgPolicy:
    def __init__(self, evaluator: Evaluator, bundle: "Bundle | None") -> None:
        """With no `bundle` the rules are the server's own, and may read anything."""
        sources = bundle.sources if bundle else []
        self.bundle = bundle
        self.cacheable = evaluator.cacheable
        self.reads = Reads(input_fields(sources), evaluator.reads_clock)
        self._evaluator = evaluator
        self._reads_chain = self.reads.touches("chain")  # most of an input's size and cost
        self._looks_inside = any(self.reads.touches(f"request.{key}") for key in _HIDDEN_BY_TUNNELS)
        self._bodies = [
            kind
            for kind in _USUAL_PATHS
            if self.reads.touches(f"request.{kind}")
            and (not sources or any(kind in source for source in sources))
        ]

    async def narrow(
        self, decision: Decision, asker: Asker, question: Question, now: float | None = None
    ) -> Decision:
        """The chain's yes, with the team's word added."""
        if unread := self._unread(question, decision):
            return replace(
                decision,
                allow=False,
                unread=tuple(sorted({*decision.unread, *unread})),
                objection=(Code.UNINSPECTABLE_BODY, ("the team's Rego depends on the body",)),
            )
        # Each reading is judged as a request of its own, so a team's rule holds for them all.
        about = asker.whole if self._reads_chain else asker.brief
        readings = product(question.methods, question.paths)
        documents = [about | _request_input(question, *reading) for reading in readings]
        results, detail = await self._evaluator.answer(documents, now)
        if not all(map(is_answer, results)):
            raise Refusal(Code.POLICY_FAILED, "exeat.org gave no set of deny or ask messages")
        if detail:
            decision = replace(decision, detail=(decision.detail or {}) | detail)
        if denials := _messages(results, "deny"):
            return replace(decision, allow=False, objection=(Code.DENIED_BY_ORG, denials))
        blind = question.protocol in TUNNELS and self._looks_inside
        if blind and results[0].get("tunnel") is not True:
            why = ("the team's Rego reads what a tunnel would hide",)
            return replace(decision, allow=False, objection=(Code.TUNNEL_NOT_ALLOWED, why))
        asks = _messages(results, "ask")
        return replace(decision, asks=decision.asks + asks) if asks else decision

    def _unread(self, question: Question, decision: Decision) -> list[Kind]:
        """A service is known by its usual path, or by a rule of the chain's that reads it."""
        if not self._bodies:
            return []
        read = question.intent.kinds if question.intent else ()
        ends = {path.rpartition("/")[2] for path in folded(question.paths)}
        there = {*decision.unread, *(kind for kind in _USUAL_PATHS if _USUAL_PATHS[kind] in ends)}
        return [kind for kind in self._bodies if kind in there and kind not in read]


def org_input(subject: Subject, question: Question, method: str, path: str) -> dict[str, Any]:
    """The public `input`, as `input.schema.json` describes it."""
    return Asker(subject).whole | _request_input(question, method, path)


def is_answer(result: object) -> bool:
    sets = [result[rule] for rule in _RULES if rule in result] if isinstance(result, dict) else []
    return bool(sets) and all(isinstance(each, list) for each in sets)


def _request_input(question: Question, method: str, path: str) -> dict[str, Any]:
    request: dict[str, Any] = {
        "protocol": question.protocol,
        "host": question.host,
        "port": question.port,
        "method": method,
        "path": path,
    }
    if git := question.git:
        if git.updates is None:
            raise Refusal(Code.UNINSPECTABLE_BODY, "the refs of this push could not be read")
        updates = [update._asdict() for update in git.updates]
        request["git"] = {"repo": git.repo, "service": git.service, "refs": updates}
    for kind, action, name in question.intent.calls if question.intent else ():
        keys = ("operation", "field") if kind == "graphql" else ("method", "tool")
        request.setdefault(kind, []).append(dict(zip(keys, (action, name), strict=True)))
    return {"secrets": question.secrets, "request": request}


def _messages(results: list[dict[str, Any]], rule: str) -> tuple[str, ...]:
    """Sorted, since the two evaluators put a set in different orders."""
    texts = {_text(message) for result in results for message in result.get(rule, ())}
    return tuple(sorted(texts))[:MAX_MESSAGES]


def _text(message: object) -> str:
    if not isinstance(message, str):
        message = orjson.dumps(message, option=orjson.OPT_SORT_KEYS).decode()
    return message[:MAX_MESSAGE]
