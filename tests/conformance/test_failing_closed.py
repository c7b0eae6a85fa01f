"""Empty, undefined, crashed and timed out all mean no, and every decision is recorded first."""

import csv
import io
import re
import resource
from contextlib import contextmanager

import pytest

from tests.conformance.harness.doors import doors, each_engine
from tests.conformance.harness.gate import TurnedAway
from tests.support.programs import program, wait_until
from tests.support.upstream import reply


@each_engine
@pytest.mark.parametrize("link", ["lead", "worker"])
def test_an_empty_list_or_no_key_denies(gate, world, link):
    rule = world.api.rule
    for allow in ([], "omitted", [rule(methods=[])], [rule(paths=[])], [rule(git={"repos": []})]):
        config = world.config(worker={"allow": [rule()]})
        config["agents"][link]["allow"] = allow
        if allow == "omitted":
            del config["agents"][link]["allow"]
        gate.configure(config)

        assert gate.refusal(gate.get(world.api)) == "not_allowed", allow
    assert not world.dialled


@doors(["auto"], ["connect"])
@pytest.mark.parametrize("key", ["allow", "methods", "paths"])
def test_null_never_allows(gate, world, key):
    gate.configure(world.config(worker={"allow": []}))
    allow = None if key == "allow" else [world.api.rule(**{key: None})]

    gate.exeat.reload(world.config(worker={"allow": allow}))  # it may be an error, or grant nothing

    assert gate.refusal(gate.get(world.api)) == "not_allowed"
    assert not world.dialled


@each_engine
def test_an_agent_that_has_left_the_configuration_is_allowed_nothing(gate, world):
    config = world.config()
    del config["agents"]["worker"]
    gate.reload(config)

    assert gate.refusal(gate.get(world.api)) == "not_allowed"
    assert not world.dialled


BROKEN_FOR_ONE_PATH = {
    "conflict": (
        'limit := 1 if input.request.path == "/broken"\nlimit := 2 if input.request.port > 0\n'
        'deny contains "over" if limit > 5',
        "policy_failed",
    ),
    "undefined": ('deny := set() if input.request.path != "/broken"', "policy_failed"),
    "endless": (
        'deny contains "never" if {\ninput.request.path == "/broken"\n'
        "n := numbers.range(1, 9999)\nsome a in n\nsome b in n\nsome c in n\na + b + c < 0\n}",
        "policy_timeout",
    ),
}


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize(("rules", "code"), BROKEN_FOR_ONE_PATH.values(), ids=BROKEN_FOR_ONE_PATH)
def test_rego_that_gives_no_answer_is_a_503(gate, world, tmp_path, rules, code):
    program("opa")
    (rego := tmp_path / "org.rego").write_text(f"package exeat.org\n{rules}\n")
    gate.configure(world.config(policy={"rego": rego}))
    client = gate.open(world.api)

    answer = client.get("/broken", gate.bearer)

    assert answer.status == 503
    assert gate.refusal(answer) in (code, "policy_failed")  # an endless one may run out of memory
    assert not world.dialled
    wait_until(lambda: client.get("/fine").status == 200, "the policy to recover")


@contextmanager
def files_cannot_grow(process):
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
@each_engine
def test_a_store_that_cannot_be_written_is_a_503_until_it_can(start, world):
    gate = start(world.config())
    client = gate.open(world.api)
    with files_cannot_grow(gate.exeat.process):
        no_ledger = client.get("/unpaid", gate.bearer)
    wait_until(lambda: client.get().status == 200, "the ledger to recover")
    with files_cannot_grow(gate.exeat.process):
        no_journal = client.get("/unrecorded", gate.bearer)
    wait_until(lambda: client.get().status == 200, "the journal to recover")

    assert (no_ledger.status, no_journal.status) == (503, 503)
    assert gate.refusal(no_ledger) in ("ledger_failed", "disk_full")
    assert gate.refusal(no_journal) in ("journal_failed", "ledger_failed", "disk_full")
    assert b"/unpaid" not in world.heard and b"/unrecorded" not in world.heard


def test_the_decision_is_recorded_before_the_request_leaves(gate, world, api):
    def read_the_journal(_, wire):
        journal = b"".join(path.read_bytes() for path in gate.project.home.glob("journal/*"))
        return reply(str(journal.count(b"/recorded-first")))

    api.answer = read_the_journal
    client = gate.open(world.api)

    assert [client.get("/recorded-first").body for _ in range(2)] == [b"1", b"2"]


@pytest.mark.slow
@doors(["auto"], ["socks"])
def test_text_that_an_agent_chose_stays_text(gate, world):
    gate.configure(world.config())
    client = gate.open(world.api)
    client.get("/private/<script>")
    client.get("/private/\xc2\x9b2J\xe2\x80\xae")
    for target in ("=cmd|'/c calc'!A1", "\x1b]0;title\x07"):
        gate.open(world.api).exchange(f"GET {target} HTTP/1.1\r\n\r\n")
        with pytest.raises(TurnedAway):
            gate.dial(target, world.api.port)
    gate.rows(6)

    table = gate.project.exeat("audit").stdout
    cells = csv.reader(io.StringIO(gate.project.exeat("audit", "--format", "csv").stdout))

    assert "<script>" in table
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", table)
    assert not [cell for row in cells for cell in row if cell.startswith(("=", "+", "@", "\x1b"))]
