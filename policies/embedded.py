"""The embedded evaluator for a team's Rego."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

from policies.bundles import ENTRYPOINT, Bundle
from policies.errors import Code, ExeatError, Refusal
from policies.host_functions import HOST_FUNCTIONS, NOW, READS_THE_CLOCK
from policies.org import Answers, is_answer, org_input
from policies.questions import Question, Subject
from policies.wasm import Instance, compile_module


class Embedded:
    """Runs on a thread of its own, so that a slow policy delays only the requests that need it."""

    def __init__(self, bundle: Bundle, cache: Path | None, timeout: float) -> None:
        self._bundle = bundle
        self._timeout = timeout
        self._module = compile_module(bundle.wasm, cache)
        self._restart()
        self._worker = ThreadPoolExecutor(1, "policy")
        self.reads_clock = READS_THE_CLOCK in self._instance.host_functions
        self.cacheable = not self.reads_clock
        self._check()

    async def answer(self, documents: list[dict[str, Any]], now: float | None) -> Answers:
        deadline = time.monotonic() + self._timeout
        return await asyncio.get_running_loop().run_in_executor(
            self._worker, self._answer, documents, now, deadline
        )

    def _answer(
        self, documents: list[dict[str, Any]], now: float | None, deadline: float
    ) -> Answers:
        NOW.set(time.time_ns() if now is None else round(now * 10**6) * 1000)
        results = []
        for document in documents:
            if time.monotonic() > deadline:
                raise Refusal(Code.POLICY_TIMEOUT, f"the policy was busy for {self._timeout:g}s")
            results.append(self._evaluate(document))
        return Answers(results)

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
        except (ValueError, TypeError, KeyError):
            raise Refusal(Code.POLICY_FAILED, "the policy's answer is not one of OPA's") from None
        return rules

    def _restart(self) -> None:
        self._instance = Instance(self._module, self._timeout)
        self._data = self._instance.load(self._bundle.data)

    def _check(self) -> None:
        """Find at load what would otherwise refuse every request."""
        if missing := sorted(self._instance.host_functions.keys() - HOST_FUNCTIONS.keys()):
            raise LacksBuiltIn(
                f"the Rego calls {', '.join(missing)}, which the embedded evaluator lacks",
                "start `opa run --server` and set policy.opa_url, or do without",
            )
        trial = Question("https", "trial.invalid", 443, ("GET",), ("/",))
        try:
            result = self._evaluate(org_input(Subject(()), trial, "GET", "/"))
        except Refusal:
            return  # this may be so for the made-up request alone
        if not is_answer(result):
            raise ExeatError(
                "package exeat.org has no deny or ask set",
                "write rules as `deny contains msg if { … }`",
            )


class LacksBuiltIn(ExeatError):
    """The Rego may be sound, but only an OPA server can run it."""
