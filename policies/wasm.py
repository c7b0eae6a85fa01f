"""Runs OPA's Wasm output under wasmtime, by OPA's ABI 1.2: one call for each decision."""

import contextlib
import ctypes
import hashlib
import math
import os
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import orjson
import wasmtime
from wasmtime import _ffi

from policies.errors import Code, ExeatError, Refusal
from policies.host_functions import HOST_FUNCTIONS, Undefined

TICK = 0.1  # seconds; the precision of a policy's time limit
MAX_MEMORY = 256 * 2**20
MAX_ARGUMENT = 4 * 2**20  # of a host function, which neither of the other limits holds back

_PAGE = 65536
_MAX_TABLE = 2**20
_EXPORTS = {  # how many i32s each takes and gives
    "builtins": (0, 1),
    "entrypoints": (0, 1),
    "opa_eval": (7, 1),
    "opa_heap_ptr_get": (0, 1),
    "opa_heap_ptr_set": (1, 0),
    "opa_json_dump": (1, 1),
    "opa_json_parse": (2, 1),
    "opa_malloc": (1, 1),
}
_OPA_EVAL_ARGUMENTS = struct.Struct("<" + "i12x" * 7)  # wasmtime_val_raw_t is 16 bytes wide

# wasmtime-py checks and boxes each argument, which costs more than a decision does. Its C API has
# a direct call, which takes and returns plain integers.
_POINTER = ctypes.c_void_p
_call_unchecked = ctypes.CFUNCTYPE(_POINTER, *[_POINTER] * 3, ctypes.c_size_t, _POINTER)(
    ("wasmtime_func_call_unchecked", _ffi.dll)
)
_set_deadline = ctypes.PYFUNCTYPE(None, _POINTER, ctypes.c_uint64)(
    ("wasmtime_context_set_epoch_deadline", _ffi.dll)
)
_strnlen = ctypes.PYFUNCTYPE(ctypes.c_size_t, _POINTER, ctypes.c_size_t)(
    ("strnlen", ctypes.CDLL(None))
)


@cache
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.memory_may_move = False  # `Instance` keeps the address of its memory
    config.parallel_compilation = False
    engine = wasmtime.Engine(config)

    def tick() -> None:
        while True:
            time.sleep(TICK)
            engine.increment_epoch()

    threading.Thread(target=tick, name="policy-clock", daemon=True).start()
    return engine


def compile_module(wasm: bytes, cache_folder: Path | None) -> wasmtime.Module:
    """Compile to machine code, or load what an earlier run compiled."""
    kept = cache_folder and cache_folder / f"{hashlib.sha256(wasm).hexdigest()}.cwasm"
    if kept:
        with contextlib.suppress(OSError, wasmtime.WasmtimeError):  # absent, or another version's
            return wasmtime.Module.deserialize(_engine(), kept.read_bytes())
    try:
        module = wasmtime.Module(_engine(), wasm)
    except wasmtime.WasmtimeError as error:
        raise ExeatError(f"the policy is not valid Wasm: {error}") from None
    if kept:
        keep(kept, bytes(module.serialize()))
    return module


def keep(path: Path, content: bytes) -> None:
    """Write a cache entry whole, or not at all. A cache that can't be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            os.replace(draft.name, path)


def _check_shape(module: wasmtime.Module) -> None:
    """`opa_eval` is called with no check of its type."""
    shapes = {
        each.name: ([*map(str, each.type.params)], [*map(str, each.type.results)])
        for each in module.exports
        if each.name in _EXPORTS and isinstance(each.type, wasmtime.FuncType)
    }
    wanted = {name: (["i32"] * takes, ["i32"] * gives) for name, (takes, gives) in _EXPORTS.items()}
    memories = sum(isinstance(each.type, wasmtime.MemoryType) for each in module.imports)
    if shapes != wanted or memories != 1:
        raise ExeatError("the policy's Wasm is not from OPA 0.31 or later", "build it again")


class Instance:
    """One running copy of a module. For one thread at a time, and of no use after a refusal.

    Whoever may push a bundle may send any Wasm, so no address or type of its is taken on trust.
    """

    def __init__(self, module: wasmtime.Module, timeout: float) -> None:
        self._timeout = timeout
        self._ticks = math.ceil(timeout / TICK) + 1
        self._store = wasmtime.Store(_engine())
        self._fault = ""
        self._store.set_limits(table_elements=_MAX_TABLE, tables=1, memories=1)  # which we give
        self._size = 0  # of its memory, when last looked at; it never shrinks
        _check_shape(module)
        try:
            self._exports = self._link(module)
            self._store.set_epoch_deadline(self._ticks)
            self.entrypoints = self._numbered("entrypoints")
            self.host_functions = self._numbered("builtins")
            self._heap: int = self._call("opa_heap_ptr_get")  # all below this outlives a decision
        except (wasmtime.Trap, wasmtime.WasmtimeError, ValueError, TypeError, AttributeError):
            raise ExeatError("the policy's Wasm does not start", "build it again") from None
        self._host_function_names = {id_: name for name, id_ in self.host_functions.items()}
        self._input, self._input_room = 0, memoryview(b"")

        self._arguments = ctypes.create_string_buffer(_OPA_EVAL_ARGUMENTS.size)
        self._result = ctypes.c_uint32.from_buffer(self._arguments)  # takes the first one's place
        self._trap = _POINTER()
        self._context = ctypes.addressof(self._store._context().contents)
        self._opa_eval = (
            self._context,
            ctypes.addressof(self._exports["opa_eval"]._func),
            ctypes.addressof(self._arguments),
            7,
            ctypes.addressof(self._trap),
        )

    @property
    def bytes_held(self) -> int:
        return self._heap

    def load(self, document: object) -> int:
        """Parse a data document once, and return the address to pass to `evaluate`."""
        return self._lasting(lambda: self._parse(orjson.dumps(document)))

    def evaluate(self, entrypoint: int, data: int, input_json: bytes) -> bytes:
        """The result set as JSON: `[{"result": …}]`, or `[]` when undefined."""
        size = len(input_json)
        if size > len(self._input_room):
            self._input = self._lasting(lambda: self._call("opa_malloc", 2 * size))
            room = (ctypes.c_char * (2 * size)).from_address(self._at(self._input, 2 * size))
            self._input_room = memoryview(room).cast("B")
        self._input_room[:size] = input_json
        _OPA_EVAL_ARGUMENTS.pack_into(
            self._arguments, 0, 0, entrypoint, data, self._input, size, self._heap, 0
        )
        _set_deadline(self._context, self._ticks)
        error = _call_unchecked(*self._opa_eval)
        if error or self._trap:
            raise self._refusal(error)
        return self._text(self._result.value)

    def _refusal(self, error: int | None) -> Refusal:
        if error:
            _ffi.wasmtime_error_delete(ctypes.cast(error, ctypes.POINTER(_ffi.wasmtime_error_t)))
        else:
            pointer = ctypes.cast(self._trap, ctypes.POINTER(_ffi.wasm_trap_t))
            if wasmtime.Trap._from_ptr(pointer).trap_code == wasmtime.TrapCode.INTERRUPT:
                return Refusal(
                    Code.POLICY_TIMEOUT,
                    f"the policy did not decide within {self._timeout:g}s",
                    "the operator must simplify the Rego or raise policy.timeout",
                )
        return Refusal(Code.POLICY_FAILED, f"the policy failed: {self._fault or 'it trapped'}")

    def _lasting(self, allocate: Callable[[], int]) -> int:
        self._store.set_epoch_deadline(self._ticks * 10)
        try:
            self._call("opa_heap_ptr_set", self._heap)
            address = allocate()
            self._heap = self._call("opa_heap_ptr_get")
        except (wasmtime.Trap, wasmtime.WasmtimeError):
            raise Refusal(Code.POLICY_FAILED, "the policy's data does not fit its memory") from None
        return address

    def _call(self, export: str, *arguments: int) -> Any:
        return self._exports[export](self._store, *arguments)

    def _parse(self, text: bytes) -> int:
        address = self._call("opa_malloc", len(text))
        ctypes.memmove(self._at(address, len(text)), text, len(text))
        return int(self._call("opa_json_parse", address, len(text)))

    def _value(self, address: int) -> Any:
        if len(text := self._text(self._call("opa_json_dump", address))) > MAX_ARGUMENT:
            raise ValueError(f"an argument is over {MAX_ARGUMENT:,} bytes")
        return orjson.loads(text)

    def _numbered(self, export: str) -> dict[str, int]:
        return {name: int(number) for name, number in self._value(self._call(export)).items()}

    def _at(self, address: int, length: int) -> int:
        """Where these bytes of its memory are in ours."""
        if address + length > self._size:
            self._size = self._memory.data_len(self._store)
        if not 0 <= address <= self._size - length:
            raise Refusal(Code.POLICY_FAILED, "the policy failed: it pointed outside its memory")
        return self._base + address

    def _text(self, address: int) -> bytes:
        start = self._at(address, 1)
        while (length := _strnlen(start, self._size - address)) == self._size - address:
            self._at(address, length + 1)  # the memory has grown, or the text has no end
        return ctypes.string_at(start, length)

    # What the module imports.

    def _link(self, module: wasmtime.Module) -> dict[str, Any]:
        imports: list[Any] = []
        for wanted in module.imports:
            kind, name = wanted.type, wanted.name or ""
            if isinstance(kind, wasmtime.MemoryType):
                limits = wasmtime.Limits(kind.limits.min, MAX_MEMORY // _PAGE)
                self._memory = wasmtime.Memory(self._store, wasmtime.MemoryType(limits))
                self._base = ctypes.addressof(self._memory.data_ptr(self._store).contents)
                imports.append(self._memory)
            elif isinstance(kind, wasmtime.FuncType) and name.startswith("opa_"):
                function = self._host_call if name.startswith("opa_builtin") else self._note
                imports.append(wasmtime.Func(self._store, kind, function))
            else:
                raise ExeatError(f"the policy's Wasm imports {name!r}, so OPA did not build it")
        self._store.set_epoch_deadline(self._ticks)
        return dict(wasmtime.Instance(self._store, module, imports).exports(self._store))

    def _note(self, address: int) -> None:
        """`opa_abort` names the cause, and the module traps straight after."""
        self._fault = self._text(address).decode(errors="replace")[:300]

    def _host_call(self, function: int, _context: int, *arguments: int) -> int:
        name = self._host_function_names[function]
        try:
            result = HOST_FUNCTIONS[name](*map(self._value, arguments))
        except Undefined:
            return 0
        except Exception as error:
            self._fault = f"{name}: {error}"
            raise
        return self._parse(orjson.dumps(result))
