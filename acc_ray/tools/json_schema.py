"""Outputs and arguments that are declared by JSON Schema. Apart, because the library takes 0.2 s to import."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import UnknownType, best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.rules import variants
from acc_ray.core.values import Json, JsonObject, as_text, parse_json

_KEYWORDS = {*Draft202012Validator.VALIDATORS, "title", "description", "default", "examples", "definitions"}
_KEYWORDS |= {"then", "else", "minContains", "maxContains", "dependencies", "additionalItems", "deprecated"}


def check_schema(schema: JsonObject) -> None:
    # The standard ignores keys that it does not know, so {"label": "str"} would let anything through.
    for key in schema:
        if key not in _KEYWORDS and not key.startswith(("$", "x-")):
            raise BadInput(f"output is a JSON Schema, which has no keyword {key!r}. {suggest(key, _KEYWORDS)}")
    if outside := next((ref for ref in _references(schema) if not ref.startswith("#")), None):
        raise BadInput(f"output refers to {outside!r}, outside itself. Nothing is fetched: put it under $defs.")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise BadInput(f"output is not a valid JSON Schema: at {error.json_path}, {error.message}.") from None


def _references(schema: Json) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(inner)


def checker(schema: JsonObject, foreign: bool = False) -> Callable[[Json], None]:
    """The patterns of a foreign schema are left to its server: Python reads another dialect, and can hang on one."""
    kind = validator_for(schema, Draft202012Validator)
    if foreign:
        kind = extend(kind, {"pattern": lambda *_: ()})  # type: ignore[no-untyped-call]
    # An empty registry, since the default one fetches any URL that a $ref names.
    validator = kind(schema, registry=Registry())

    def check(value: Json) -> None:
        try:
            error = best_match(validator.iter_errors(value))
        except Unresolvable as unresolved:
            raise ValueError(f"the schema has a broken reference: {unresolved}") from None
        except (re.error, UnknownType, TypeError, AttributeError) as broken:
            raise ValueError(f"the schema itself is faulty: {broken!s:.200}") from None
        if error:
            raise ValueError(f"at {error.json_path}, {error.message:.500}")

    return check


def coerced(value: Json, schema: Json, root: Json = None) -> Json:
    """A number or a truth value that came as text, or the reverse, in the type that the schema asks for."""
    root = schema if root is None else root
    options = variants(schema, root)
    declared = (each.get("type") for each in options)
    kinds = {kind for each in declared for kind in (each if isinstance(each, list) else [each])}
    if isinstance(value, dict) and len(options) == 1:
        return {key: coerced(inner, options[0].get("properties", {}).get(key), root) for key, inner in value.items()}
    if isinstance(value, list) and len(options) == 1:
        return [coerced(inner, options[0].get("items"), root) for inner in value]
    if isinstance(value, str) and not kinds & {"string", None}:
        with suppress(ValueError):
            return parse_json(value)
    return as_text(value) if type(value) in (int, float) and kinds - {"null"} == {"string"} else value
