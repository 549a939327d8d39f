"""Calling a `@tool` function: from JSON to its arguments, and from its result to text."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from acc_ray.core.spec import explain
from acc_ray.core.values import Json, JsonObject, as_text
from acc_ray.tools.tool import AnyTool, Context


class FunctionTool:
    def __init__(self, tool: AnyTool) -> None:
        self._tool, self.spec = tool, tool.spec

    def coerce(self, text: str) -> JsonObject:
        return dict(dump(validate(self._tool.arguments, text)))

    def bind(self, args: JsonObject) -> dict[str, Any]:
        model = self._tool.arguments
        values = validate(model, msgspec.json.encode(args))
        if (again := dump(values)) != args and not _same_but_for_sets(self._tool, again, args):
            raise ValueError("its arguments change when they are validated again, so the gate cannot judge them")
        return {field.alias or name: getattr(values, name) for name, field in model.model_fields.items()}

    async def run(self, arguments: dict[str, Any], context: Callable[[], Context], pool: Executor) -> str:
        tool = self._tool
        if tool.context_parameters:
            arguments = arguments | dict.fromkeys(tool.context_parameters, context())
        if tool.is_async:
            value = await tool.function(**arguments)
        else:
            value = await asyncio.get_running_loop().run_in_executor(pool, partial(_call, tool.function, arguments))
            if inspect.isawaitable(value):  # an async function under a plain decorator
                value = await value
        return _text(value)


def validate(model: type[BaseModel], text: str | bytes) -> BaseModel:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    except Exception as error:  # noqa: BLE001 - a user's validator may raise anything
        raise ValueError(f"{type(error).__name__}: {error}") from None


def dump(values: BaseModel) -> Json:
    return msgspec.json.decode(values.model_dump_json(by_alias=True, round_trip=True, warnings=False))


def _same_but_for_sets(tool: AnyTool, one: Json, other: Json) -> bool:
    def unordered(value: Json) -> Json:
        if isinstance(value, dict):
            return {key: unordered(inner) for key, inner in value.items()}
        return sorted(map(unordered, value), key=repr) if isinstance(value, list) else value

    return '"uniqueItems":true' in as_text(tool.spec.parameters) and bool(unordered(one) == unordered(other))


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("StopIteration") from error


def _text(value: object) -> str:
    """Never raises for an odd value: the call has had its effect, and must not be reported as an error."""
    if isinstance(value, str):
        return value
    try:
        return to_json(value, fallback=_whole, inf_nan_mode="strings").decode()
    except ValueError:
        return repr(value)


def _whole(value: Any) -> object:
    """Tables and arrays in full: their own text leaves rows out."""
    for method in ("to_pylist", "tolist", "to_csv"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
