"""`@tool`: a typed function whose effect is declared."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema

from acc_ray.core.errors import BadInput, ToolError
from acc_ray.core.roles import ToolSpec
from acc_ray.core.spec import Effect, Risk
from acc_ray.core.values import JsonObject, as_text
from acc_ray.governance import secrets

_P = ParamSpec("_P")
_R = TypeVar("_R")
_ARGUMENTS = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Context:
    """Given to a parameter of this type, which the model never sees."""

    idempotency_key: str  # the same on every attempt of one call
    task_id: str
    principal: str
    workspace: Path | None = None
    secret_names: Sequence[str] = ()
    folder: str = ""  # of `acc run SPEC --workspace`

    def secret(self, name: str) -> str:
        """The value of a secret that the role names."""
        if name not in self.secret_names:
            raise ToolError(f"The role does not name the secret {name}. Add it to the role's secrets.")
        if (value := secrets.read(name)) is None:
            raise ToolError(secrets.missing(name))
        return value


class Tool(Generic[_P, _R]):
    """Calling it calls the function, ungated, as in a unit test."""

    def __init__(self, function: Callable[_P, _R], **declared: Any) -> None:
        self.function = function
        name = declared.pop("name", None) or getattr(function, "__name__", "")
        description = declared.pop("description", None) or inspect.getdoc(function) or ""
        try:
            if not (inspect.isfunction(function) or inspect.ismethod(function)):
                raise TypeError("it is not a function or a method")
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise TypeError("it is a generator. Return the whole result.")
            if "self" in inspect.signature(function).parameters:
                raise TypeError("it takes `self`. Declare the bound method: acc.tool(effect=...)(instance.method).")
            # Resolved now: a pickled function loses the globals that only its annotations name.
            self.hints = get_type_hints(function, include_extras=True)
            self.spec = ToolSpec(name, description=description, parameters=schema_of(self.arguments), **declared)
            if '"writeOnly":true' in as_text(self.spec.parameters):
                raise TypeError("arguments are journaled, so none can be of a secret type. Read secrets in the tool.")
            if (edits := self.spec.edits) and (self.spec.effect != "edit" or self.hints.get(edits) is None):
                raise TypeError('edits goes with effect="edit", and names the typed parameter that holds the path.')
        except (NameError, TypeError, BadInput, PydanticUserError) as error:
            raise BadInput(f"{name or function!r} cannot be a tool: {str(error).splitlines()[0]}") from None

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.spec.name}: {self.spec.effect}>"

    def __getstate__(self) -> JsonObject:
        return {name: vars(self)[name] for name in ("function", "hints", "spec")}

    @cached_property
    def context_parameters(self) -> list[str]:
        return [name for name, hint in self.hints.items() if hint in (Context, Context | None) and name != "return"]

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def arguments(self) -> type[BaseModel]:
        """Fields go by alias, since a parameter may be called `schema` or `json`."""
        fields: dict[str, Any] = {}
        for number, (name, parameter) in enumerate(inspect.signature(self.function).parameters.items()):
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"every parameter must be one that can be passed by name, and {parameter} is not")
            if name not in self.context_parameters:
                hint = self.hints.get(name, Any)
                hint = hint | None if parameter.default is None else hint
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"p{number}"] = (Annotated[hint, Field(alias=name)], default)
        return create_model("Arguments", __config__=_ARGUMENTS, **fields)


AnyTool = Tool[..., Any]


def tool(
    function: object = None,
    /,
    *,
    effect: Effect | None = None,
    risk: Risk = "low",
    idempotent: bool = False,
    polling: bool = False,
    untrusted_output: bool = False,
    destination: str | None = None,
    edits: str | None = None,
    timeout: float | None = None,
    name: str | None = None,
    description: str | None = None,
) -> Callable[[Callable[_P, _R]], Tool[_P, _R]]:
    """Declare a tool. `effect` is required: "read", "edit" (inside the workspace) or "write" (anything else)."""
    if function is not None or effect is None:
        raise BadInput('A tool must declare its effect: write @acc.tool(effect="read"), or "edit" or "write".')

    def declare(function: Callable[_P, _R]) -> Tool[_P, _R]:
        return Tool(
            function,
            effect=effect,
            risk=risk,
            idempotent=idempotent,
            polling=polling,
            untrusted_output=untrusted_output,
            destination=destination,
            edits=edits,
            timeout=timeout,
            name=name,
            description=description,
        )

    return declare


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[BaseModel]) -> JsonObject:
    """Titles only repeat the names, at a cost in every prompt."""
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema
