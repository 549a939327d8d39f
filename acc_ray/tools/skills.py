"""A pack's skill. Its Python is never imported here: each call is a process in the sandbox."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

from acc_ray.core.errors import BadInput, ToolError
from acc_ray.core.roles import Sandbox, ToolSpec
from acc_ray.core.values import Json, JsonObject, as_text, checked_input, parse_json
from acc_ray.tools.json_schema import check_callers, checked_callers, coerced
from acc_ray.tools.sandbox.run import run
from acc_ray.tools.tool import Context

# It stands in for the two names of ACC's that a skill imports.
_RUNNER = """
import asyncio, importlib, inspect, json, os, pathlib, sys, types
for name in ("acc", "acc.skills", "acc.skills.skill_runtime"):
    sys.modules[name] = module = types.ModuleType(name)
    module.Skill, module.SkillInvocationError = object, type("SkillInvocationError", (Exception,), {})
for name, content in FILES.items():
    (path := pathlib.Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
sys.path.insert(0, os.getcwd())
out = os.fdopen(os.dup(1), "w")
for number in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), number)
try:
    result = getattr(importlib.import_module(MODULE), CLASS)().invoke(json.loads(ARGS))
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    print(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False), end="", file=out, flush=True)
except Exception as error:
    print(f"{type(error).__name__}: {error}", end="", file=out, flush=True)
    sys.exit(1)
"""


def program(files: Mapping[str, bytes], module: str, name: str) -> bytes:
    if not name.isidentifier() or f"{module.replace('.', '/')}.py" not in files:
        raise BadInput(f"a skill needs {module}.py, and the name of its class in it as adapter_class.")
    return f"FILES, MODULE, CLASS = {(dict(sorted(files.items())), module, name)!a}\n{_RUNNER}".encode()


def checked_schema(schema: Json) -> JsonObject:
    return checked_callers(checked_input(schema))


class Skill:
    def __init__(self, spec: ToolSpec, source: bytes, limits: Sandbox) -> None:
        self.spec, self._source, self._limits = spec, source.decode(), limits.but(read=())
        self._slots = asyncio.Semaphore(2 * (os.cpu_count() or 1))

    def coerce(self, text: str) -> JsonObject:
        return self.bind(coerced(parse_json(text), self.spec.parameters))

    def bind(self, args: JsonObject) -> dict[str, Any]:
        check_callers(self.spec.parameters, args)
        return args

    async def run(self, arguments: dict[str, Any], context: Callable[[], Context], pool: Executor) -> str:
        async with self._slots:
            done = await run([sys.executable], f"ARGS = {as_text(arguments)!a}\n{self._source}", None, self._limits)
        if done.limit or done.code:
            raise ToolError(f"Stopped at the sandbox's limit of {done.limit}." if done.limit else done.output)
        return done.output
