"""A role's code, loaded: it coerces the model's arguments, runs tools and checks outputs."""

import asyncio
import inspect
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from acc_ray.core import events as ev
from acc_ray.core.errors import CodeUnavailable, suggest
from acc_ray.core.prompts import RawCall
from acc_ray.core.roles import READ_RESULT, PinnedRole
from acc_ray.core.spec import explain
from acc_ray.core.values import Json, JsonObject, as_text, parse_json
from acc_ray.tools.code import Loader
from acc_ray.tools.tool import Context, Tool

MAX_CALLS_PER_REPLY = 128
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
AnyTool = Tool[..., Any]


class Toolbox:
    def __init__(self, role: PinnedRole, roots: Sequence[str], load: Loader, read_result: AnyTool) -> None:
        self._role = role
        self.tools: dict[str, AnyTool] = {READ_RESULT: read_result}
        try:
            for spec in role.tools:
                assert spec.code
                found = load(spec.code, roots)
                self.tools[spec.name] = found if isinstance(found, Tool) else Tool(found, effect=spec.effect)
            self._output_class = load(role.output_code, roots) if role.output_code else None
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a user's module may raise anything
            raise CodeUnavailable(
                f"The code of role {role.name!r} cannot be loaded ({type(error).__name__}: {error}). "
                "Mend it and start the collective again."
            ) from None
        self._check_schema: Callable[[Json], None] | None = None
        if role.output and not self._output_class:
            from acc_ray.tools.json_schema import checker

            self._check_schema = checker(role.output)

    def calls_of(self, raws: Sequence[RawCall], step: int, truncated: bool) -> tuple[ev.Call, ...]:
        """Coerce by each tool's schema. From here on the gate, the reviewer and the tool see the same arguments."""
        problem = "the reply was cut off at the token limit. Make a shorter call." if truncated else ""
        if len(raws) > MAX_CALLS_PER_REPLY:
            raws, problem = raws[:1], f"a reply may hold {MAX_CALLS_PER_REPLY} calls, and this one has {len(raws)}."
        calls: list[ev.Call] = []
        for number, raw in enumerate(raws):
            ref = raw.ref if raw.ref and all(raw.ref != call.ref for call in calls) else f"c{step:05}{number:03}"
            calls.append(ev.Call(f"{step}.{number}", ref, raw.tool, *self._coerce(raw, problem)))
        return tuple(calls)

    def _coerce(self, raw: RawCall, problem: str) -> tuple[JsonObject, str]:
        text = raw.arguments.strip() or "{}"
        try:
            args = parse_json(text)
            if not isinstance(args, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            return {}, problem or f"the arguments of {raw.tool} must be a JSON object: {error}."
        if problem:
            return args, problem
        if raw.tool not in self.tools:
            return args, f"there is no tool {raw.tool!r}. {suggest(raw.tool[:64], self._role.tool_named)}"
        try:
            return _dump(_validate(self.tools[raw.tool].arguments, text)), ""
        except ValueError as error:
            return args, f"bad arguments for {raw.tool}: {error}."

    def bind(self, call: ev.Call) -> dict[str, Any]:
        """The keyword arguments that the recorded ones stand for. Raises ValueError if they now mean others."""
        if call.tool not in self.tools:
            raise ValueError(f"the role no longer has the tool {call.tool!r}")
        model = self.tools[call.tool].arguments
        values = _validate(model, msgspec.json.encode(call.args))
        if (again := _dump(values)) != call.args and not _same_but_for_sets(self.tools[call.tool], again, call.args):
            raise ValueError("its arguments change when they are validated again, so the gate cannot judge them")
        return {field.alias or name: getattr(values, name) for name, field in model.model_fields.items()}

    async def run(self, name: str, arguments: dict[str, Any], context: Callable[[], Context], pool: Executor) -> str:
        tool = self.tools[name]
        if tool.context_parameters:
            arguments = arguments | dict.fromkeys(tool.context_parameters, context())
        if tool.is_async:
            value = await tool.function(**arguments)
        else:
            value = await asyncio.get_running_loop().run_in_executor(pool, partial(_call, tool.function, arguments))
            if inspect.isawaitable(value):  # an async function under a plain decorator
                value = await value
        return _text(value)

    def parse_output(self, text: str) -> Json:
        """The value that an answer stands for. Raises ValueError with advice for the model."""
        if (schema := self._role.output) is None:
            return text
        text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text.strip())) else text.strip()
        wants_text = schema.get("type") == "string" or text in schema.get("enum", ())
        if wants_text and not text.startswith('"'):
            text = msgspec.json.encode(text).decode()
        value = parse_json(text)
        if self._check_schema:
            self._check_schema(value)
            return value
        assert self._output_class
        return _dump(_validate(self._output_class, text))


def _validate(model: type[BaseModel], text: str | bytes) -> BaseModel:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    except Exception as error:  # noqa: BLE001 - a user's validator may raise anything
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _dump(values: BaseModel) -> Json:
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
