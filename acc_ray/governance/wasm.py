"""A host for Rego compiled to WASM (OPA's ABI 1.2 and up)."""

import struct
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import wasmtime

from acc_ray.core.errors import AccError
from acc_ray.core.values import Json
from acc_ray.journal.home import write_private
from acc_ray.shipped import SHIPPED

CONSTITUTION = SHIPPED / "policies" / "constitution.wasm"
PAGE_BYTES = 65_536
MAX_MEMORY_BYTES = 512 * 2**20
FUEL = 5 * 10**9  # a few seconds at most

# Each parameter or result of a call costs wasmtime-py about 15 microseconds, so this shim has none: it reads the
# entry point and the input's length from a block of memory, and writes back the result's address and length.
_SHIM = """
(module
  (import "env" "memory" (memory 2))
  (import "env" "block" (global $block i32))
  (import "env" "data" (global $data i32))
  (import "env" "opa_eval" (func $eval (param i32 i32 i32 i32 i32 i32 i32) (result i32)))
  (func (export "run") (local $input i32) (local $length i32) (local $result i32) (local $end i32)
    (local.set $input (i32.add (global.get $block) (i32.const 8)))
    (local.set $length (i32.load offset=4 (global.get $block)))
    (local.set $end (local.tee $result (call $eval
      (i32.const 0) (i32.load (global.get $block)) (global.get $data) (local.get $input) (local.get $length)
      (i32.and (i32.add (i32.add (local.get $input) (local.get $length)) (i32.const 15)) (i32.const -8))
      (i32.const 0))))
    (loop $scan
      (if (i32.load8_u (local.get $end))
        (then (local.set $end (i32.add (local.get $end) (i32.const 1))) (br $scan))))
    (i32.store (global.get $block) (local.get $result))
    (i32.store offset=4 (global.get $block) (local.get $end))))
"""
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
        """Compiling takes half a second, so the result is kept in `cache`, which must be as private as the keys."""
        config = wasmtime.Config()
        config.consume_fuel = True
        config.parallel_compilation = False  # its threads would stay, with their memory
        engine = wasmtime.Engine(config)
        try:
            wasm = CONSTITUTION.read_bytes()
            digest = sha256(wasm).hexdigest()
            module = _cached(engine, wasm, cache / f"{digest}.cwasm") if cache else wasmtime.Module(engine, wasm)
        except (OSError, wasmtime.WasmtimeError) as error:
            raise PolicyError(
                f"The constitution {CONSTITUTION} cannot be loaded, and nothing runs without it. "
                f"Reinstall acc-ray. ({error})"
            ) from None
        return cls(digest, engine, module, wasmtime.Module(engine, _SHIM))


def _cached(engine: wasmtime.Engine, wasm: bytes, path: Path) -> wasmtime.Module:
    with suppress(OSError, wasmtime.WasmtimeError):  # absent, or built by another release or for another processor
        return wasmtime.Module.deserialize(engine, path.read_bytes())
    module = wasmtime.Module(engine, wasm)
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
            raise PolicyError(f"The policy needs built-ins that this host lacks: {', '.join(builtins)}.")
        self._entry_points: dict[str, int] = self._dump(self._call("entrypoints"))
        document = self._parse(data)
        self._block = (self._call("opa_heap_ptr_get") + 7) & -8
        constant = wasmtime.GlobalType(wasmtime.ValType.i32(), False)
        imports = [wasmtime.Global(store, constant, value) for value in (self._block, document)]
        shim = wasmtime.Instance(store, policy.shim, [self._memory, *imports, self._exports["opa_eval"]])
        self._run: Any = shim.exports(store)["run"]
        self._view = self._look()

    def evaluate(self, entry_point: str, input: bytes) -> bytes:
        """The JSON result set, which is empty if the rule is undefined."""
        start = self._block + _BLOCK.size
        end = start + len(input)
        try:
            if end + PAGE_BYTES > len(self._view):
                self._memory.grow(self._store, len(input) // PAGE_BYTES + 2)
                self._view = self._look()
            _BLOCK.pack_into(self._view, self._block, self._entry_points[entry_point], len(input))
            self._view[start:end] = input
            self._store.set_fuel(FUEL)
            self._run(self._store)
        except (wasmtime.Trap, wasmtime.WasmtimeError, KeyError) as error:
            raise PolicyError(f"The policy failed: {str(error).strip().splitlines()[-1].strip()}") from None
        start, end = _BLOCK.unpack_from(self._view, self._block)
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
