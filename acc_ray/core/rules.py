"""Category C rules: data that can only narrow what the constitution allows."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from acc_ray.core.errors import suggest
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject

_NUMBER, _SCALAR = (int, float), (int, float, str, bool, type(None))
OPERAND_TYPES: dict[str, tuple[type, ...]] = {
    "eq": _SCALAR,
    "ne": _SCALAR,
    "gt": _NUMBER,
    "gte": _NUMBER,
    "lt": _NUMBER,
    "lte": _NUMBER,
    "in": (list, tuple),
    "not_in": (list, tuple),
    "contains": (str,),
    "prefix": (str,),
    "matches": (str,),
}


def _bare_values_mean_equal(when: Any) -> Any:
    if not isinstance(when, dict):
        return when
    return {field: tests if isinstance(tests, dict) else {"eq": tests} for field, tests in when.items()}


class Rule(Spec):
    """Ask a person about, or deny, the actions on which every condition of `when` holds."""

    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]{0,63}$")]
    then: Literal["ask", "deny"]
    on: Literal["tool", "input", "output"] = "tool"
    tool: str | None = None  # None: every tool that has the fields in `when`
    when: Annotated[JsonObject, BeforeValidator(_bare_values_mean_equal)] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if re.match(r"[AB]-", self.id):
            raise ValueError(f"rule ids that start with {self.id[:2]!r} belong to the constitution. Rename it.")
        if self.tool and self.on != "tool":
            raise ValueError(f"rule {self.id!r} is on the {self.on}, so it cannot name a tool.")
        for field, tests in self.when.items():
            if not tests:
                raise ValueError(f"rule {self.id!r} has no test for {field!r}. Write, say, {{'eq': 1}}.")
            for operator, operand in tests.items():
                if operator not in OPERAND_TYPES:
                    raise ValueError(f"unknown test {operator!r}. {suggest(operator, OPERAND_TYPES)}")
                items = operand if isinstance(operand, list | tuple) else [operand]
                if any(isinstance(item, float) and not math.isfinite(item) for item in items):
                    raise ValueError(f"{operator!r} in rule {self.id!r} takes no {operand!r}. Use a finite number.")
                if type(operand) not in OPERAND_TYPES[operator]:
                    wanted = " or ".join(kind.__name__ for kind in OPERAND_TYPES[operator])
                    raise ValueError(f"{operator!r} in rule {self.id!r} takes {wanted}, not {operand!r}.")
        return self

    def mismatch(self, schema: JsonObject) -> str | None:
        """Why the conditions cannot be meant for values of this schema: a misspelt field or choice."""
        for path, tests in self.when.items():
            found = variants(schema, schema)
            for name in path.split("."):
                if not all("properties" in variant for variant in found):
                    break
                if name not in (known := [key for variant in found for key in variant["properties"]]):
                    return f"there is no field {path!r}. {suggest(name, known)}"
                inner = (variant["properties"].get(name) for variant in found)
                found = [variant for each in inner if each is not None for variant in variants(each, schema)]
            else:
                choices = [choice for variant in found for choice in variant.get("enum", ())]
                named = [*tests.get("in", ()), tests.get("eq")] if all("enum" in variant for variant in found) else []
                if wrong := [value for value in named if value is not None and value not in choices]:
                    return f"{path} is never {wrong[0]!r}. {suggest(str(wrong[0]), map(str, choices))}"
        return None

    @property
    def fields(self) -> set[str]:
        """The top-level fields that the conditions read."""
        return {path.split(".")[0] for path in self.when}


def variants(schema: Any, root: JsonObject) -> list[JsonObject]:
    """What a value may be, null aside, with references followed one step."""
    schema = schema if isinstance(schema, dict) else {}
    if "anyOf" in schema:
        return [variant for each in schema["anyOf"] if each != {"type": "null"} for variant in variants(each, root)]
    return [root.get("$defs", {}).get(schema.get("$ref", "").removeprefix("#/$defs/"), schema)]
