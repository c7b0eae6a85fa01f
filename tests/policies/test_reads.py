"""The published schema of `input`, and which of it a piece of Rego reads."""

import json
import subprocess

import jsonschema
import orjson
import pytest

from policies.org import org_input
from policies.questions import Call, Git, Intent, RefUpdate
from policies.reads import INPUT_SCHEMA, Reads, input_fields
from tests.policies.asking import question, subject_of
from tests.support.programs import program

RULES = [
    "a.test",
    {"host": "a.test", "methods": "GET", "paths": "/a/**"},
    {"host": "a.test", "git": {"repos": "acme/app", "push": "refs/**", "actions": "create"}},
    {"host": "a.test", "paths": "/graphql", "graphql": {"operations": "query"}},
    {"host": "a.test", "paths": "/mcp", "mcp": {"tools": "search"}},
    {"host": "a.test", "paths": "/rpc", "jsonrpc": {"methods": "eth_call"}},
]
FULL = {"allow": RULES, "deny": RULES, "ask": RULES, "secrets": "a", "budget": {"bytes": "1MB"}}
CALLS = (Call("graphql", "query", "viewer"), Call("rpc", "tools/call", "search"))


@pytest.mark.parametrize(
    "asked",
    [
        question("GET", "https://a.test/", secrets=("a",)),
        question("", "tcp://a.test:22"),
        question("POST", "http://a.test/", intent=Intent(("graphql", "rpc"), CALLS)),
        question("POST", "https://a.test/")._replace(
            git=Git("acme/app", "push", "POST", (RefUpdate("refs/tags/v1", "delete"),))
        ),
    ],
)
def test_real_inputs_fit_the_schema(asked):
    for subject in (subject_of({}), subject_of(FULL, FULL, task="T-1")):
        document = org_input(subject, asked, asked.methods[0], asked.paths[0])
        jsonschema.validate(
            json.loads(orjson.dumps(document)), json.loads(INPUT_SCHEMA.read_text())
        )


def test_opa_finds_misspelt_fields_by_the_schema(tmp_path):
    right = [
        "input.agent.task == null",
        'input.request.git.refs[_].action == "delete"',
        "input.chain[_].grant.budget.bytes > 1",
        "input.chain[_].grant.allow[_].methods == null",
    ]
    wrong = ["input.request.methd", "input.agnet.name", "input.chain[_].grant.budget.byte"]
    rules = [f'deny contains "no" if {test}' for test in right + wrong]
    (tmp_path / "org.rego").write_text("\n".join(["package exeat.org", *rules]))
    command = [program("opa"), "check", "--format=json", "--schema", INPUT_SCHEMA, tmp_path]
    errors = json.loads(subprocess.run(command, capture_output=True, timeout=60).stderr)["errors"]
    assert sorted(error["location"]["row"] for error in errors) == [6, 7, 8]


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ('input.request.host == input["agent"].name', {"request.host", "agent.name"}),
        ('x := "input.a" # input.b\ny := `input.c`; data.input.d', set()),
        ('x := "#"; input.chain[0].name', {"chain"}),
        ('x := "\\""; input.request[key]', {"request"}),
        ('object.get(input, ["request", "path"], "")', {""}),
        ("import input.request\nrequest.path", {"request.path"}),
        ("import input.request as r\nr.port; f(r)", {"request.port", "request"}),
        ("import input as i\ni.secrets", {"secrets"}),
        ('$"input.a {f("#", {1})} \\{ {input.b}"; input.c', {"b", "c"}),
        ('$`" {input.a} #`; input.b', {"a", "b"}),
    ],
)
def test_the_fields_that_rego_reads(source, fields):
    assert input_fields([source]) == fields


def test_a_field_is_touched_through_its_parent_or_its_child():
    reads = Reads(frozenset(["agent", "request.git.repo"]))
    assert all(map(reads.touches, ["agent.name", "request", "request.git"]))
    assert not any(map(reads.touches, ["agents", "request.path", "request.git.refs"]))
    assert Reads(input_fields([])).touches("chain")
