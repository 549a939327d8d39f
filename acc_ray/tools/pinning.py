"""From a role with Python objects in it to one that is plain data."""

import inspect
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from acc_ray.core.errors import BadInput
from acc_ray.core.roles import Model, PinnedRole, Role, ToolSpec
from acc_ray.core.values import JsonObject, checked_input
from acc_ray.tools.code import CodeStore, resolve
from acc_ray.tools.tool import Tool, schema_of


def pin(role: Role, default_model: Model, store: CodeStore) -> PinnedRole:
    try:
        tools = [_pin_tool(_imported(tool), store) for tool in role.tools]
        pinned: JsonObject = {"tools": tools, "model": _pin_model(role.model or default_model)}
        return PinnedRole(**dict(role) | pinned | _pin_output(_imported(role.output), store))
    except BadInput as error:
        raise BadInput(f"Role {role.name!r}: {error}") from None


def output_class(role: Role) -> type[BaseModel] | None:
    output = _imported(role.output)
    return output if inspect.isclass(output) and issubclass(output, BaseModel) else None


def _imported(thing: Any) -> Any:
    if not isinstance(thing, str):
        return thing
    try:
        return resolve(thing)
    except Exception as error:  # noqa: BLE001 - a user's module may raise anything
        raise BadInput(f"{thing!r} cannot be imported ({type(error).__name__}: {error}).") from None


def _pin_tool(tool: Any, store: CodeStore) -> ToolSpec:
    if not isinstance(tool, Tool):
        raise BadInput(f'{getattr(tool, "__name__", tool)!r} is not a tool. Put @acc.tool(effect="...") above it.')
    return tool.spec.but(code=store.save(tool))


def _pin_model(model: Model) -> Model:
    if model.backend == "embedded" and model.model and (folder := Path(model.model).expanduser()).is_dir():
        return model.but(model=str(folder.resolve()))
    return model


def _pin_output(output: Any, store: CodeStore) -> JsonObject:
    if output is None:
        return {}
    if inspect.isclass(output) and issubclass(output, BaseModel):
        return {"output": schema_of(output), "output_code": store.save(output)}
    if not isinstance(output, dict) or not output:
        raise BadInput(f"output takes a pydantic model or a JSON Schema, not {output!r:.60}.")
    from acc_ray.tools.json_schema import check_schema

    check_schema(schema := checked_input(output))
    return {"output": schema}
