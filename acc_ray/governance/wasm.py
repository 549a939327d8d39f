"""A host for Rego compiled to WASM (OPA's ABI 1.2 and up)."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import wasmtime

from acc_ray.core.errors import AccError
from acc_ray.core.values import Json
from acc_ray.journal.home import write_private
from acc_ray.shipped import SHIPPED

CONSTITUTION = SHIPPED / "policies" / "constitution.wasm"
USERS_ENTRY = "acc/entry/decision"
PAGE_BYTES = 65_536
MAX_MEMORY_BYTES = 512 * 2**20
FUEL = 5 * 10**9  # a few seconds at most

# A call into WASM costs wasmtime-py 15 microseconds, and as much again for each parameter. So this shim has none,
# and evaluates many inputs. The block holds the entry point and the end of the inputs, which follow it, one a line.
# The results go behind the inputs, one a line, and their end replaces that of the inputs.
_SHIM = """
(module
  (import "env" "memory" (memory 2))
  (import "env" "block" (global $block i32))
  (import "env" "data" (global $data i32))
  (import "env" "opa_eval" (func $eval (param i32 i32 i32 i32 i32 i32 i32) (result i32)))
  (func $length (param $start i32) (param $stop i32) (result i32) (local $at i32)
    (local.set $at (local.get $start))
    (loop $scan
      (if (i32.ne (i32.load8_u (local.get $at)) (local.get $stop))
        (then (local.set $at (i32.add (local.get $at) (i32.const 1))) (br $scan))))
    (i32.sub (local.get $at) (local.get $start)))
  (func (export "run") (local $in i32) (local $end i32) (local $out i32) (local $size i32) (local $result i32)
    (local.set $in (i32.add (global.get $block) (i32.const 8)))
    (local.set $out (local.tee $end (i32.load offset=4 (global.get $block))))
    (loop $each
      (local.set $size (call $length (local.get $in) (i32.const 10)))
      (local.set $result (call $eval
        (i32.const 0) (i32.load (global.get $block)) (global.get $data) (local.get $in) (local.get $size)
        (i32.and (i32.add (local.get $out) (i32.const 15)) (i32.const -8))  ;; the heap starts afresh each time
        (i32.const 0)))
      (local.set $in (i32.add (local.get $in) (i32.add (local.get $size) (i32.const 1))))
      (local.set $size (call $length (local.get $result) (i32.const 0)))
      (memory.copy (local.get $out) (local.get $result) (local.get $size))
      (local.set $out (i32.add (local.get $out) (i32.add (local.get $size) (i32.const 1))))
      (i32.store8 (i32.sub (local.get $out) (i32.const 1)) (i32.const 10))
      (br_if $each (i32.lt_u (local.get $in) (local.get $end))))
    (i32.store offset=4 (global.get $block) (local.get $out))))
"""
_encode_lines = msgspec.json.Encoder().encode_lines
_NO_VALUES = SimpleNamespace(params=(), results=())
_BLOCK = struct.Struct("<II")


class PolicyError(AccError):
    """The policy cannot be loaded, or failed while it ran."""


@dataclass(frozen=True)
class Policy:
    """A compiled module, from which instances are cheap."""

    digest: str
    engine: wasmtime.Engine
    module: wasmtime.Module
    shim: wasmtime.Module

    @classmethod
    def load(cls, cache: Path | None = None) -> "Policy":
        try:
            return cls.of(CONSTITUTION.read_bytes(), cache)
        except (OSError, PolicyError) as error:
            raise PolicyError(
                f"The constitution {CONSTITUTION} cannot be loaded, and nothing runs without it. "
                f"Reinstall acc-ray. ({error})"
            ) from None

    @classmethod
    def of(cls, wasm: bytes, cache: Path | None = None) -> "Policy":
        """Compiling takes half a second, so the result is kept in `cache`, which must be as private as the keys."""
        engine, digest = _engine(), sha256(wasm).hexdigest()
        try:
            module = _cached(engine, wasm, cache / f"{digest}.cwasm") if cache else _compiled(wasm)
        except wasmtime.WasmtimeError as error:
            raise PolicyError(f"It is no policy in WASM: {str(error).splitlines()[0]}") from None
        return cls(digest, engine, module, wasmtime.Module(engine, _SHIM))


def kept_as(digest: str) -> str:
    """The file beside the journal that holds a constitution, by which its decisions are checked in later releases."""
    return f"constitution-{digest}.wasm"


@lru_cache(1)
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    config.parallel_compilation = False  # its threads would stay, with their memory
    return wasmtime.Engine(config)


@lru_cache(4)  # a process may found many homes, as tests do
def _compiled(wasm: bytes) -> wasmtime.Module:
    return wasmtime.Module(_engine(), wasm)


def _cached(engine: wasmtime.Engine, wasm: bytes, path: Path) -> wasmtime.Module:
    with suppress(OSError, wasmtime.WasmtimeError):  # absent, or built by another release or for another processor
        return wasmtime.Module.deserialize(engine, path.read_bytes())
    module = _compiled(wasm)
    with suppress(OSError):  # a reader may have no home
        write_private(path, bytes(module.serialize()))
    return module


class Instance:
    """A policy with its data. It serves one caller at a time, and is not to be used again after an error."""

    def __init__(self, policy: Policy, data: Json) -> None:
        self._store = store = wasmtime.Store(policy.engine)
        store.set_limits(memory_size=MAX_MEMORY_BYTES)
        store.set_fuel(FUEL)
        self._memory = wasmtime.Memory(store, wasmtime.MemoryType(wasmtime.Limits(16, None)))
        linker = wasmtime.Linker(policy.engine)
        linker.define(store, "env", "memory", self._memory)
        linker.define_unknown_imports_as_traps(policy.module)
        self._exports: Any = linker.instantiate(store, policy.module).exports(store)
        if builtins := self._dump(self._call("builtins")):
            raise PolicyError(
                f"The policy needs built-ins that this host lacks: {', '.join(builtins)}. Do without them."
            )
        self.entry_points: dict[str, int] = self._dump(self._call("entrypoints"))
        document = self._parse(data)
        self._block = (self._call("opa_heap_ptr_get") + 7) & -8
        constant = wasmtime.GlobalType(wasmtime.ValType.i32(), False)
        imports = [wasmtime.Global(store, constant, value) for value in (self._block, document)]
        shim = wasmtime.Instance(store, policy.shim, [self._memory, *imports, self._exports["opa_eval"]])
        shim_exports: Any = shim.exports(store)
        self._run = shim_exports["run"]
        self._run.type = lambda _: _NO_VALUES  # else it is asked of the engine anew at every call
        self._view = self._look()

    def evaluate(self, entry_point: str, inputs: Sequence[object]) -> bytes:
        """A line of JSON for each of one or more inputs: its result set, which is empty if the rule is undefined."""
        lines = _encode_lines(inputs)
        start = self._block + _BLOCK.size
        end = start + len(lines)
        try:
            if end + PAGE_BYTES > len(self._view):
                self._memory.grow(self._store, len(lines) // PAGE_BYTES + 2)
                self._view = self._look()
            _BLOCK.pack_into(self._view, self._block, self.entry_points[entry_point], end)
            self._view[start:end] = lines
            self._store.set_fuel(FUEL)
            self._run(self._store)
        except (wasmtime.Trap, wasmtime.WasmtimeError, KeyError) as error:
            raise PolicyError(f"The policy failed: {str(error).strip().splitlines()[-1].strip()}") from None
        start, end = end, _BLOCK.unpack_from(self._view, self._block)[1]
        if end > len(self._view):  # the policy grew its memory, which never moves
            self._view = self._look()
        return bytes(self._view[start:end])

    def _look(self) -> memoryview:
        return memoryview(self._memory.get_buffer_ptr(self._store)).cast("B")

    def _call(self, name: str, *arguments: int) -> int:
        return int(self._exports[name](self._store, *arguments))

    def _parse(self, value: Json) -> int:
        encoded = msgspec.json.encode(value)
        address = self._call("opa_malloc", len(encoded))
        self._memory.write(self._store, encoded, address)
        return self._call("opa_json_parse", address, len(encoded))

    def _dump(self, value: int) -> Json:
        start = self._call("opa_json_dump", value)
        return msgspec.json.decode(bytes(self._look()[start:]).partition(b"\0")[0])
