"""The built-in policy: asks `rego/exeat/chain`, and reads its answer.

Nothing here compares a request with a rule. That is the Rego's job.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from policies.errors import Code, Refusal
from policies.layout import rego_data, rego_input
from policies.questions import Decision, Question, Subject, Verdict
from policies.wasm import Instance, compile_module

WASM = Path(__file__).with_name("builtin.wasm")
MAX_LOADED = 64 * 2**20  # chains are never unloaded, so past this the instance starts afresh


class Builtin:
    """Each chain is parsed into the instance once, so a decision pays only for its request."""

    def __init__(self, wasm: bytes, cache: Path | None, timeout: float) -> None:
        self._module = compile_module(wasm, cache)
        self._timeout = timeout
        self._restart()

    def decide(self, key: int, subject: Subject, question: Question) -> Decision:
        """`key` stands for `subject`, and is never used for another."""
        try:
            data = self._loaded.get(key) or self._load(key, subject)
            answer = self._instance.evaluate(0, data, orjson.dumps(rego_input(question)))
        except Refusal:
            self._restart()
            raise
        return _read(answer)

    def _load(self, key: int, subject: Subject) -> int:
        if self._instance.bytes_held > MAX_LOADED:
            self._restart()
        self._loaded[key] = self._instance.load(rego_data(grant for _, grant in subject.links))
        return self._loaded[key]

    def _restart(self) -> None:
        self._instance = Instance(self._module, self._timeout)
        self._loaded: dict[int, int] = {}


@lru_cache(maxsize=1024)  # many requests, few distinct answers
def _read(answer: bytes) -> Decision:
    results = orjson.loads(answer)
    return read_decision(results[0]["result"] if results else None)


def read_decision(result: dict[str, Any] | None) -> Decision:
    """From the value of `data.exeat.chain.decision`, or None where that is undefined."""
    if not result:
        raise Refusal(Code.POLICY_FAILED, "the built-in policy gave no decision")
    verdicts, ranges = [], []
    for link in result["links"]:
        readings = link.get("matched", ())
        rules = [link["rule"]] if "rule" in link else [rule[0] for got in readings for rule in got]
        verdicts.append(Verdict(link["why"], tuple(sorted(set(rules)))))
        ranges += [tuple(network for rule in got for network in rule[1:]) for got in readings]
    return Decision(
        result["allow"] is True,
        tuple(verdicts),
        tuple(dict.fromkeys(ranges)),
        asks=tuple(f"ask[{rule}] of link {link + 1}" for link, rule in result["asks"]),
        unread=tuple(sorted(set(result["unread"]))),
        detail={"rules": [verdict.place for verdict in verdicts]},
    )
