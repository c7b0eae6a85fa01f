"""A team's own Rego, in `package exeat.org`. It runs apart from ours, and only narrows."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import orjson

from policies.bundles import ENTRYPOINT, Bundle
from policies.errors import Code, ExeatError, Refusal
from policies.host_functions import HOST_FUNCTIONS, READS_THE_CLOCK
from policies.paths import folded
from policies.questions import TUNNELS, Decision, Kind, Question, Subject
from policies.reads import Reads, input_fields
from policies.wasm import Instance, compile_module

MAX_MESSAGES = 8
MAX_MESSAGE = 500

_RULES = ("deny", "ask")
_USUAL_PATHS: dict[Kind, str] = {"graphql": "graphql", "rpc": "mcp"}  # by their last segment
_COMMENT_LINE = re.compile(r"^\s*#[^`\n]*$", re.MULTILINE)
# Any use of `input` other than these may read what a tunnel hides.
_LOOKS_INSIDE = re.compile(
    r"\binput\b(?!\.(?:version|agent|chain|sandbox|secrets|request\.(?:host|port|protocol))\b)"
)


class OrgPolicy:
    """Runs on a thread of its own, so that a slow policy delays only the requests that need it."""

    def __init__(self, bundle: Bundle, cache: Path | None, timeout: float) -> None:
        self._bundle = bundle
        self._timeout = timeout
        self._module = compile_module(bundle.wasm, cache)
        self._restart()
        self._worker = ThreadPoolExecutor(1, "policy")
        code = _COMMENT_LINE.sub("", "\n".join(bundle.sources))
        self._looks_inside = not code or bool(_LOOKS_INSIDE.search(code))
        self._reads = [
            kind for kind in _USUAL_PATHS if not code or re.search(rf"[.\"]{kind}\b", code)
        ]
        self.cacheable = READS_THE_CLOCK not in self._instance.host_functions
        self.reads = Reads(input_fields(bundle.sources), not self.cacheable)
        self._check()

    async def narrow(self, decision: Decision, subject: Subject, question: Question) -> Decision:
        """The chain's yes, with the team's word added."""
        read = question.intent.kinds if question.intent else ()
        ends = {path.rpartition("/")[2] for path in folded(question.paths)}
        if unread := [
            kind for kind in self._reads if _USUAL_PATHS[kind] in ends and kind not in read
        ]:
            return replace(
                decision,
                allow=False,
                unread=tuple(sorted({*decision.unread, *unread})),
                objection=(Code.UNINSPECTABLE_BODY, ("the team's Rego depends on the body",)),
            )
        deadline = time.monotonic() + self._timeout
        results = await asyncio.get_running_loop().run_in_executor(
            self._worker, self._evaluate_readings, subject, question, deadline
        )
        if not all(map(_is_answer, results)):
            raise Refusal(Code.POLICY_FAILED, "exeat.org gave no set of deny or ask messages")
        if denials := _messages(results, "deny"):
            return replace(decision, allow=False, objection=(Code.DENIED_BY_ORG, denials))
        blind = question.protocol in TUNNELS and self._looks_inside
        if blind and results[0].get("tunnel") is not True:
            why = ("the team's Rego reads what a tunnel would hide",)
            return replace(decision, allow=False, objection=(Code.TUNNEL_NOT_ALLOWED, why))
        return replace(decision, asks=decision.asks + _messages(results, "ask"))

    def _evaluate_readings(
        self, subject: Subject, question: Question, deadline: float
    ) -> list[dict[str, Any]]:
        """Each reading is judged as a request of its own, so a team's rule holds for them all."""
        results = []
        for method, path in product(question.methods, question.paths):
            if time.monotonic() > deadline:
                raise Refusal(Code.POLICY_TIMEOUT, f"the policy was busy for {self._timeout:g}s")
            results.append(self._evaluate(org_input(subject, question, method, path)))
        return results

    def _evaluate(self, document: dict[str, Any]) -> dict[str, Any]:
        """The package's rules by name, whether the bundle exports it whole or rule by rule."""
        text = orjson.dumps(document)
        rules: dict[str, Any] = {}
        try:
            for name, number in self._instance.entrypoints.items():
                package, _, rule = name.rpartition("/")
                if ENTRYPOINT in (name, package):
                    for found in orjson.loads(self._instance.evaluate(number, self._data, text)):
                        rules |= found["result"] if name == ENTRYPOINT else {rule: found["result"]}
        except Refusal:
            self._restart()
            raise
        return rules

    def _restart(self) -> None:
        self._instance = Instance(self._module, self._timeout)
        self._data = self._instance.load(self._bundle.data)

    def _check(self) -> None:
        """Find at load what would otherwise refuse every request."""
        if missing := sorted(self._instance.host_functions.keys() - HOST_FUNCTIONS.keys()):
            raise ExeatError(
                f"the Rego calls {', '.join(missing)}, which the embedded evaluator lacks",
                "write the rule with the built-ins that docs/policy.md lists",
            )
        trial = Question("https", "trial.invalid", 443, ("GET",), ("/",))
        try:
            result = self._evaluate(org_input(Subject(()), trial, "GET", "/"))
        except Refusal:
            return  # this may be so for the made-up request alone
        if not _is_answer(result):
            raise ExeatError(
                "package exeat.org has no deny or ask set",
                f"write rules as `deny contains msg if {{ … }}`, and build with -e {ENTRYPOINT}",
            )


def org_input(subject: Subject, question: Question, method: str, path: str) -> dict[str, Any]:
    """The public `input`, as `input.schema.json` describes it."""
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
    return {
        "version": 1,
        "chain": [
            {"name": name, "path": subject.path(index), "grant": grant.model_dump(mode="json")}
            for index, (name, grant) in enumerate(subject.links)
        ],
        "agent": {
            "name": subject.path().rpartition("/")[2],
            "path": subject.path(),
            "project": subject.project,
            "trust": subject.trust,
            "task": subject.task,
        },
        "sandbox": {
            "id": subject.sandbox,
            "runtime": subject.runtime,
            "launched_by": subject.launched_by,
        },
        "secrets": question.secrets,
        "request": request,
    }


def _is_answer(result: dict[str, Any]) -> bool:
    sets = [result[rule] for rule in _RULES if rule in result]
    return bool(sets) and all(isinstance(each, list) for each in sets)


def _messages(results: list[dict[str, Any]], rule: str) -> tuple[str, ...]:
    texts = [_text(message) for result in results for message in result.get(rule, ())]
    return tuple(dict.fromkeys(texts))[:MAX_MESSAGES]


def _text(message: object) -> str:
    return (message if isinstance(message, str) else orjson.dumps(message).decode())[:MAX_MESSAGE]
