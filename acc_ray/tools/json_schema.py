"""Outputs that are declared by JSON Schema. Apart, because the library takes 0.2 s to import."""

from collections.abc import Callable

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.values import Json, JsonObject

_KEYWORDS = {*Draft202012Validator.VALIDATORS, "title", "description", "default", "examples", "definitions"}
_KEYWORDS |= {"then", "else", "minContains", "maxContains", "dependencies", "additionalItems", "deprecated"}


def check_schema(schema: JsonObject) -> None:
    # The standard ignores keys that it does not know, so {"label": "str"} would let anything through.
    for key in schema:
        if key not in _KEYWORDS and not key.startswith(("$", "x-")):
            raise BadInput(f"output is a JSON Schema, which has no keyword {key!r}. {suggest(key, _KEYWORDS)}")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise BadInput(f"output is not a valid JSON Schema: at {error.json_path}, {error.message}.") from None


def checker(schema: JsonObject) -> Callable[[Json], None]:
    # An empty registry, since the default one fetches any URL that a $ref names.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def check(value: Json) -> None:
        try:
            error = best_match(validator.iter_errors(value))
        except Unresolvable as unresolved:
            raise ValueError(f"the schema refers outside itself: {unresolved}") from None
        if error:
            raise ValueError(f"at {error.json_path}, {error.message:.500}")

    return check
