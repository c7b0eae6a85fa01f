"""The embedded evaluator and a real OPA server give the same decisions.

Cases go to the server in batches, through the modules that a sidecar uploads, since a round trip
for each would take minutes. A sample goes the whole way, one by one, as requests do.
"""

import random
from collections import Counter

import pytest

from policies import opa_server
from policies.config import PolicyConfig
from policies.layout import rego_input
from policies.org import Asker, org_input
from policies.policy import Policy
from policies.questions import Call, Git, Intent, RefUpdate
from tests.policies.asking import question, subject_of
from tests.policies.opa import OpaServer, Tools

NOBODY = subject_of()
CHAINS, QUESTIONS, ONE_BY_ONE = 100, 100, 2

RULES = """package exeat.org
deny contains sprintf("%s may not reach %s", [input.agent.path, input.request.path]) if {
    some prefix in data.closed
    startswith(lower(input.request.path), prefix)
}
deny contains "tags" if regex.match(`^refs/tags/`, input.request.git.refs[_].ref)
deny contains "deep" if { contains(input.agent.path, "third"); count(input.secrets) > 0 }
ask contains "deleting" if input.request.method == "DELETE"
tunnel if input.request.port == 443
"""
HOSTS = ["a.test"] * 6 + ["*.test", "*", "b.a.test", "a.test:8443"]
PATTERNS = ["/**", "/a/**", "/*/b", "/a/*/é", "/v1.0/$batch", "/Users(1)/**", "/**/b", "/a*b/**"]
SEGMENTS = ["a"] * 4 + ["b", "B", "c/..", "", "%61", "a;x", "v1.0", "$batch", "Users(1)", "%C3%A9"]
METHODS = ["GET", "POST", "DELETE", "HEAD"]
INTENTS = [
    {"git": {"repos": ["acme/*"], "push": ["refs/heads/agent/**", "refs/tags/*"]}},
    {"paths": ["/graphql"], "graphql": {"operations": ["query"], "fields": ["view*"]}},
    {"paths": ["/mcp"], "mcp": {"tools": ["read_*"]}},
]
REFS = ["refs/heads/agent/x", "refs/heads/main", "refs/tags/v1"]
CALLS = {
    "graphql": [Call("graphql", "query", "viewer"), Call("graphql", "mutation", "merge")],
    "mcp": [Call("rpc", "tools/call", "read_file"), Call("rpc", "tools/call", "write_file")],
}


def a_rule(dice):
    plain = {"paths": dice.sample(PATTERNS, 2), "methods": dice.sample(METHODS, 3)}
    shape = dice.choice([plain, plain, {"paths": plain["paths"]}, *INTENTS])
    return {"host": dice.choice(HOSTS)} | shape


def a_grant(dice):
    broad = {
        "host": "a.test",
        "protocol": dice.choice(["http", "tls"]),
        "addresses": dice.choice([[], ["10.0.0.0/8"]]),
        "other_credentials": dice.random() < 0.5,
    }
    return {
        "allow": [a_rule(dice) for _ in range(3)] + [broad] * (dice.random() < 0.6),
        "deny": [a_rule(dice) for _ in range(dice.randrange(2))],
        "ask": [a_rule(dice) for _ in range(dice.randrange(2))],
        "secrets": dice.choice([[], ["github"], ["github"]]),
    }


def a_question(dice):
    host = dice.choice(["a.test"] * 7 + ["b.a.test", "a.test:8443", "c.example"])
    more = {"secrets": ("github",) * (dice.random() < 0.15), "foreign": dice.random() < 0.1}
    match kind := dice.choice(["web"] * 6 + ["git", "graphql", "mcp", "tls"]):
        case "git":
            push = Git("acme/app", "push", "POST", (RefUpdate(dice.choice(REFS), "update"),))
            return question("POST", f"https://{host}/acme/app/git-receive-pack", git=push, **more)
        case "graphql" | "mcp":
            calls = tuple(dice.sample(CALLS[kind], dice.randint(1, 2)))
            intent = dice.choice([None, Intent((calls[0].kind,), calls)])
            return question("POST", f"https://{host}/{kind}", intent=intent, **more)
        case "tls":
            return question("", f"tls://{host}")
    path = "/".join(dice.choices(SEGMENTS, k=dice.randint(1, 3)))
    return question(dice.choice([*METHODS, "POST DELETE"]), f"https://{host}/{path}", **more)


def in_one_batch(upload, documents, shared):
    query = (
        "x := [r | some each in input.cases; case := object.union(input.shared, each); "
        f"r := data.{upload.name}_entry.result with input as case]"
    )
    reply = upload._server.asking.ad_hoc_query(query, {"cases": documents, "shared": shared})
    return reply["result"][0]["x"]


@pytest.mark.slow
async def test_ten_thousand_cases_get_the_same_decision(tmp_path, monkeypatch):
    (org := tmp_path / "org").mkdir()
    (org / "org.rego").write_text(RULES)
    (org / "data.json").write_text('{"closed": ["/b/a", "/users(1)"]}')
    dice, seen = random.Random(6), Counter()
    with OpaServer() as server:
        embedded, served = (
            Policy.load(PolicyConfig(rego=[org], timeout=60, opa_url=url), tmp_path, Tools())
            for url in (None, server.url)
        )
        chain, team = served._team._chain.upload, served._team.org._evaluator.upload
        for _ in range(CHAINS):
            subject = subject_of(*(a_grant(dice) for _ in range(dice.choice([1, 1, 2, 3]))))
            questions = {}
            while len(questions) < QUESTIONS:
                questions[a_question(dice)] = None
            here, there, asker = embedded.judge(subject), served.judge(subject), Asker(subject)
            expected = [await here.decide(asked) for asked in questions]
            for asked, decision in list(zip(questions, expected, strict=True))[:ONE_BY_ONE]:
                assert await there.decide(asked) == decision, (subject, asked)

            requests = [{"request": rego_input(asked)} for asked in questions]
            results = in_one_batch(chain, requests, asker.laid_out)
            readings = [
                {key: org_input(NOBODY, asked, method, path)[key] for key in ("secrets", "request")}
                for asked, result in zip(questions, results, strict=True)
                if result["allow"]
                for method in asked.methods
                for path in asked.paths
            ]
            answers = {chain: iter(results), team: iter(in_one_batch(team, readings, asker.brief))}
            with monkeypatch.context() as patch:
                patch.setattr(
                    opa_server.Upload, "ask", lambda self, _, got=answers: next(got[self])
                )
                patch.setattr(opa_server.Server, "run", at_once)
                for asked, decision in zip(questions, expected, strict=True):
                    assert await there.decide(asked) == decision, (subject, asked)
                    seen.update(["case", *{verdict.why for verdict in decision.verdicts}])
                    seen[decision.objection[0] if decision.objection else decision.allow] += 1
                    seen["ask"] += bool(decision.allow and decision.asks)
    assert seen["case"] == 10_000
    assert min(seen[True], seen[False]) > 1500, seen
    kinds = (
        "denied_by_org",
        "ask",
        "deny_rule",
        "secret",
        "credentials",
        "some_readings",
        "hidden",
    )
    assert all(seen[kind] > 10 for kind in kinds), seen


async def at_once(_, work):
    return work()
