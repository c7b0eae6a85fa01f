"""Running a team's tests: tables through the sidecar's evaluator, and Rego through `opa test`."""

import base64
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from broker.chains import Chain
from broker.minting import mint
from exeat.config import Config
from exeat.rights import written
from exeat.spelling import suggest
from exeat.summary import for_the_operator
from exeat.terminal import note
from exeat.toolkit.places import Place, Places
from exeat.toolkit.sources import Sources, careful_disk, copied, local_sources, shown
from exeat.toolkit.tables import Case, Row
from policies.errors import ExeatError
from policies.policy import Policy
from sidecar.explain import Explanation, Particulars, explain

_ENDINGS = ("_test.rego", "_test.yaml", "_test.yml")


class Result(NamedTuple):
    place: Place
    name: str
    outcome: Literal["pass", "fail", "skip"]
    why: tuple[str, ...] = ()


def find_tests(config: Config, named: Sequence[Path]) -> list[Path]:
    """Those named; or else the tables beside the configuration, and all tests in its Rego."""
    found: list[Path] = []
    for path in named:
        if not (below := _tests_below(path) if path.is_dir() else [path]):
            raise ExeatError(
                f"{path} holds no tests", "their names end in _test.yaml or _test.rego"
            )
        found += below
    if not named:
        found += sorted(config.named.parent.glob("*_test.y*ml")) if config.named else []
        for path in local_sources(config.policy):
            beside = path.with_name(f"{path.stem}_test.rego")
            found += _tests_below(path) if path.is_dir() else [beside] if beside.exists() else []
    return list({path.resolve(): shown(path) for path in found}.values())


def _tests_below(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*_test.*")
        if file.name.endswith(_ENDINGS)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


async def run_rows(config: Config, rows: Sequence[Row], now: float | None) -> list[Result]:
    """Chains are signed with a key that is thrown away, so the state folder is never touched."""
    policy, places = Policy.load(config.policy, None, careful_disk()), Places(config)
    for warning in policy.warnings:
        note(f"warning: {warning}")
    chains: dict[tuple[str, str | None], Chain] = {}
    results = []
    with tempfile.TemporaryDirectory() as home:
        for place, case in rows:
            try:
                who = _agent_of(case, config), case.task
                if who not in chains:
                    chains[who] = mint(Path(home), config.project, config.agents, *who)
                found = await _ask(config, policy, chains[who], case, now)
            except ExeatError as error:
                raise ExeatError(f"{place}: {error.reason}", error.hint) from None
            name = case.name or f"{chains[who].path}: {case.request}"
            if _meets(case, found):
                results.append(Result(place, name, "pass"))
            else:
                why = tuple(_account(case, found, places))
                results.append(Result(place, name, "fail", why))
    return results


def _agent_of(case: Case, config: Config) -> str:
    if case.agent is None and len(config.agents) > 1:
        raise ExeatError("this case names no agent", suggest("", config.agents, "agents"))
    return config.choose_agent(case.agent)


async def _ask(
    config: Config, policy: Policy, chain: Chain, case: Case, now: float | None
) -> Explanation:
    now = now if case.at is None else case.at
    if config.policy.opa_url:
        if now is not None:
            raise ExeatError("an OPA server keeps its own time", "test the sources: --rego PATH")
    elif policy.reads.clock and now is None:
        raise ExeatError(
            "the policy reads the clock, so this case needs a time",
            "add at: 2030-01-07T09:30:00Z to it or to the top of the table, or pass --at",
        )
    for name in case.secrets:
        if name not in config.secrets:  # not repeated, since it may be a secret's value
            hint = suggest(name, config.secrets, "secrets defined")
            raise ExeatError("that is not the name of a secret in the configuration", hint)
    stated = case.model_dump(
        include={"graphql", "mcp", "jsonrpc", "trust", "runtime", "launched_by"}
    )
    method, url = case.request.split()
    given = Particulars(**stated, now=now)
    return await explain(
        policy, chain, config.secrets, config.upstream, method, url, case.secrets, case.push, given
    )


def _meets(case: Case, found: Explanation) -> bool:
    reason = found.refusal.reason if found.refusal else "; ".join(found.asks)
    code = found.refusal.code if found.refusal else None
    return (
        found.decision == case.expect
        and case.code in (None, code)
        and (case.reason or "") in reason
    )


def _account(case: Case, found: Explanation, places: Places) -> Iterator[str]:
    expected = " ".join(filter(None, (case.expect, case.code, case.reason and repr(case.reason))))
    if refusal := found.refusal:
        yield f"expected {expected}, got deny {refusal.code}: {refusal.reason}"
    elif found.asks:
        yield f"expected {expected}, got ask: {'; '.join(found.asks)}"
    else:
        yield f"expected {expected}, got allow"
    for link in found.links[:-1] if case.task else found.links:  # a task repeats its agent's rules
        agent = link.agent.rpartition("/")[2]
        where = "" if link.rules else f" ({places.of('agents', agent)})"
        yield f"{'yes' if link.allow else 'no '}  {link.agent} {link.summary}{where}"
        for label, rule in link.rules.items():
            kind, _, index = label.removesuffix("]").partition("[")
            yield f"       {places.of_rule(agent, kind, int(index))}: {label}: {written(rule)}"
    if refusal and refusal.hint:
        yield f"hint: {for_the_operator(refusal.hint)}"


def run_rego(config: Config, tests: Sequence[Path], embedded: bool) -> tuple[list[Result], str]:
    """The results, and a note if they don't come from the kind of evaluator that sidecars use."""
    with copied(local_sources(config.policy), tests) as sources:
        offline = sources.json("capabilities", "--current") | {"allow_net": []}
        (sources.folder / "offline.json").write_text(json.dumps(offline))
        wasm = embedded and "WebAssembly: available" in sources.opa("version").stdout
        reports = sources.json(
            *("test", "--format=json", "--capabilities=offline.json", "--timeout=60s"),
            *(f"--target={'wasm' if wasm else 'rego'}", *sources.roots),
        )
        results = sorted(_result(report, sources) for report in reports or ())
    for test in tests:
        if not any(result.place.file == test for result in results):
            raise ExeatError(f"{test} holds no tests", "a test is a rule whose name starts test_")
    caveat = "this opa has no Wasm, so its interpreter ran the Rego tests; tables use the sidecar's"
    return results, caveat if embedded and not wasm else ""


def _result(report: dict[str, Any], sources: Sources) -> Result:
    place = Place(sources.originals[report["location"]["file"]], report["location"]["row"])
    name = f"{report['package'].removeprefix('data.')}.{report['name']}"
    if report.get("skip"):
        return Result(place, name, "skip")
    if "error" not in report and not report.get("fail"):
        return Result(place, name, "pass")
    why = "it is false or undefined"
    if "error" in report:
        why = report["error"].get("message", "opa could not run it")
    printed = base64.b64decode(report.get("output", "")).decode(errors="replace")
    return Result(place, name, "fail", (sources.in_own_names(why), *printed.splitlines()))
