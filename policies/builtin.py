"""The built-in policy: lays a chain out for `rego/exeat/chain`, asks it, and reads its answer.

Nothing here compares a request with a rule. That is the Rego's job.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from policies.errors import Code, Refusal
from policies.grants import AllowRule, Grant, Rule
from policies.hosts import WEB_PORTS
from policies.paths import fold, folded
from policies.patterns import Compiled, compile_pattern
from policies.questions import Decision, Git, Question, Subject, Verdict
from policies.wasm import Instance, compile_module

WASM = Path(__file__).with_name("builtin.wasm")
MAX_LOADED = 64 * 2**20  # chains are never unloaded, so past this the instance starts afresh

# Whoever may tunnel to a host may also let the sidecar look.
_PROTOCOLS = {
    "http": ["https", "http"],
    "tls": ["https", "tls"],
    "tcp": ["https", "http", "tls", "tcp"],
}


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


def rego_data(grants: Iterable[Grant]) -> dict[str, Any]:
    return {
        "links": [
            {"allow": _index(grant.allow), "deny": _index(grant.deny), "secrets": grant.secrets}
            for grant in grants
        ]
    }


def rego_input(question: Question) -> dict[str, Any]:
    return {
        "protocol": question.protocol,
        "host": question.host,
        "port": question.port,
        "methods": question.methods,
        "paths": question.paths,
        "folded_paths": folded(question.paths),
        "secrets": question.secrets,
        "foreign": question.foreign,
        "git": question.git and _git(question.git),
    }


def _git(git: Git) -> dict[str, Any]:
    refs = None if git.updates is None else [f"/{update.ref}" for update in git.updates]
    return {
        "service": git.service,
        "method": git.method,
        "repo": f"/{git.repo}",
        "folded_repo": fold(f"/{git.repo}"),
        "refs": refs,
        "folded_refs": folded(refs or ()),
    }


def _index(rules: Sequence[Rule]) -> dict[str, Any]:
    """By host, so that the rules for other hosts cost a request nothing."""
    named: dict[str, list[Any]] = {}
    wildcard: list[Any] = []
    for index, rule in enumerate(rules):
        host = rule.pattern.host
        group = wildcard if host.startswith("*") else named.setdefault(host, [])
        group.append(_rule(index, rule) | {"suffix": host.removeprefix("*")})
    return {"named": named, "wildcard": wildcard}


def _rule(index: int, rule: Rule) -> dict[str, Any]:
    port = rule.pattern.port
    spell: Callable[[str], str]
    own: dict[str, Any]
    if isinstance(rule, AllowRule):
        spell = str
        own = {
            "ports": [port] if port else WEB_PORTS,
            "methods": rule.methods,
            "protocols": _PROTOCOLS[rule.protocol],
            "other_credentials": rule.other_credentials,
            "result": [index, *rule.addresses],
        }
    else:
        spell = fold
        # Servers answer HEAD by running GET, so denying one denies the other.
        implied = ("HEAD",) if "GET" in (rule.methods or ()) else ()
        own = {
            "ports": port and [port],
            "methods": rule.methods and rule.methods + implied,
            "index": index,
        }

    def patterns(texts: Iterable[str], lead: str = "") -> list[Compiled]:
        return [compile_pattern(spell(lead + text)) for text in texts]

    git = rule.git and {
        "repos": patterns(rule.git.repos, "/"),
        "push": patterns(rule.git.push, "/"),
    }
    return own | {"paths": None if rule.paths is None else patterns(rule.paths), "git": git}


@lru_cache(maxsize=1024)  # many requests, few distinct answers
def _read(answer: bytes) -> Decision:
    results = orjson.loads(answer)
    if not results:
        raise Refusal(Code.POLICY_FAILED, "the built-in policy gave no decision")
    result = results[0]["result"]
    verdicts, ranges = [], []
    for link in result["links"]:
        readings = link.get("matched", ())
        rules = [link["rule"]] if "rule" in link else [rule[0] for got in readings for rule in got]
        verdicts.append(Verdict(link["why"], tuple(sorted(set(rules)))))
        ranges += [tuple(network for rule in got for network in rule[1:]) for got in readings]
    matched = [
        f"{'deny' if verdict.why == 'deny_rule' else 'allow'}[{verdict.rules[0]}]"
        if verdict.rules
        else None
        for verdict in verdicts
    ]
    return Decision(
        result["allow"] is True,
        tuple(verdicts),
        tuple(dict.fromkeys(ranges)),
        detail={"rules": matched},
    )
