"""A pushed bundle may hold any Wasm, and none may reach outside its own memory."""

import pytest
import wasmtime

from policies.bundles import Bundle
from policies.embedded import Embedded
from policies.errors import ExeatError, Refusal
from policies.host_functions import HOST_FUNCTIONS, MAX_VALUES
from policies.wasm import Instance, compile_module

SOUND = {
    "memory": '(import "env" "memory" (memory 1))',
    "more": "",
    "malloc": "i32.const 100",
    "dump": "local.get 0",
    "arguments": "i32 " * 7,
    "eval": "i32.const 16",
}
MODULE = """(module (import "env" "opa_abort" (func $abort (param i32))) {memory} {more}
  (data (i32.const 8) "{{}}") (data (i32.const 24) "{{\\"exeat/org\\": 0}}")
  (data (i32.const 16) "[]") (data (i32.const 65535) "x")
  (func (export "entrypoints") (result i32) i32.const 24)
  (func (export "builtins") (export "opa_heap_ptr_get") (result i32) i32.const 8)
  (func (export "opa_heap_ptr_set") (param i32))
  (func (export "opa_malloc") (param i32) (result i32) {malloc})
  (func (export "opa_json_parse") (param i32 i32) (result i32) i32.const 0)
  (func (export "opa_json_dump") (param i32) (result i32) {dump})
  (func (export "opa_eval") (param {arguments}) (result i32) {eval}))"""


def run(**changes):
    instance = Instance(
        compile_module(wasmtime.wat2wasm(MODULE.format(**SOUND | changes)), None), 5
    )
    return instance.evaluate(0, instance.load({}), b"{}")


def test_the_sound_one_runs():
    assert run() == b"[]"


@pytest.mark.parametrize(
    "change",
    [
        *({at: f"i32.const {n}"} for at in ("malloc", "dump", "eval") for n in (-64, 65535, 2**20)),
        {"eval": "i32.const -64 call $abort unreachable"},
        {"dump": "unreachable"},
        {"dump": "i32.const 16"},
        {"arguments": "i32 " * 8},
        {"memory": "(memory 1)"},
        {"more": "(memory 1)"},
        {"more": "(table 100000000 funcref)"},
    ],
    ids=str,
)
def test_one_that_opa_did_not_build_is_refused(change):
    with pytest.raises(ExeatError):
        run(**change)


async def test_an_answer_that_is_no_result_refuses_only_that_request():
    wasm = bytes(wasmtime.wat2wasm(MODULE.format(**SOUND | {"eval": "i32.const 24"})))
    evaluator = Embedded(Bundle({"policy.wasm": wasm}, "it"), None, 5)  # so other teams' load too
    with pytest.raises(Refusal, match="not one of OPA's"):
        await evaluator.answer([{}], None)


def test_the_host_does_only_so_much_work_for_it(monkeypatch):
    with pytest.raises(ValueError, match="at most"):
        HOST_FUNCTIONS["sprintf"]("%999v", [0] * (MAX_VALUES + 1))
    monkeypatch.setattr("policies.wasm.MAX_ARGUMENT", 1)
    with pytest.raises(ExeatError):
        run()
