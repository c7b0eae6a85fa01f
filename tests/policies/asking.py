"""Puts questions to the real policy in few words."""

import asyncio
import json
import subprocess
from functools import cache

from policies.config import PolicyConfig
from policies.grants import Grant
from policies.hosts import parse_endpoint
from policies.paths import readings
from policies.policy import Policy
from policies.questions import TUNNELS, Question, Subject
from tests.support.programs import program


@cache
def builtin_policy():
    return Policy.load(PolicyConfig())


def subject_of(*grants, **more):
    names = ("lead", "child", "third", "fourth", "fifth")
    return Subject(tuple(zip(names, map(Grant.model_validate, grants), strict=False)), **more)


def judge_of(*grants):
    return builtin_policy().judge(subject_of(*grants))


def question(method, url, **more):
    """`method` may be several, as in `POST DELETE`. A tunnel's is ignored."""
    protocol, _, rest = url.partition("://")
    authority, _, path = rest.partition("/")
    endpoint = parse_endpoint(authority, 80 if protocol == "http" else 443)
    if protocol in TUNNELS:
        return Question(protocol, *endpoint, **more)
    return Question(protocol, *endpoint, tuple(method.split()), readings(f"/{path}"), **more)


def decide(judge, asked):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(judge.decide(asked))
    finally:
        loop.close()


def ask(judge, method, url, **more):
    return decide(judge, question(method, url, **more))


def opa_eval(query, document=None, *files):
    """What OPA's own interpreter makes of `query`."""
    loads = [f"--data={file}" for file in files]
    command = [program("opa"), "eval", "--stdin-input", *loads, query]
    output = subprocess.check_output(command, input=json.dumps(document).encode(), timeout=60)
    return json.loads(output)["result"][0]["expressions"][0]["value"]
