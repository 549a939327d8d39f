"""Outputs and arguments that are declared by JSON Schema. Apart, because the library takes 0.2 s to import."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import re2
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import UnknownType, best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from acc_ray.core.errors import BadInput, suggest
from acc_ray.core.rules import variants
from acc_ray.core.values import Json, JsonObject, as_text, parse_json

_KEYWORDS = {*Draft202012Validator.VALIDATORS, "title", "description", "default", "examples", "definitions"}
_KEYWORDS |= {"then", "else", "minContains", "maxContains", "dependencies", "additionalItems", "deprecated"}
_COSTLY = {"patternProperties", "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$schema", "$id"}
_QUIET = re2.Options()
_QUIET.log_errors = False
MAX_CALLERS_CHARS, MAX_CALLERS_PARTS, MAX_CHECKS = 32_000, 600, 100_000
# The patterns of an MCP tool are left to its server: Python reads another dialect, and can hang on one.
WITHOUT_PATTERNS = {"pattern": lambda *_: ()}


def check_schema(schema: JsonObject) -> None:
    # The standard ignores keys that it does not know, so {"label": "str"} would let anything through.
    for key in schema:
        if key not in _KEYWORDS and not key.startswith(("$", "x-")):
            raise BadInput(f"output is a JSON Schema, which has no keyword {key!r}. {suggest(key, _KEYWORDS)}")
    references = (part.get("$ref") for part in _parts(schema))
    if outside := next((ref for ref in references if isinstance(ref, str) and not ref.startswith("#")), None):
        raise BadInput(f"output refers to {outside!r}, outside itself. Nothing is fetched: put it under $defs.")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise BadInput(f"output is not a valid JSON Schema: at {error.json_path}, {error.message}.") from None


def _parts(schema: Json) -> Iterator[JsonObject]:
    if isinstance(schema, dict):
        yield schema
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _parts(inner)


def checked_callers(schema: Json) -> JsonObject:
    """A caller's schema must not be able to keep an agent busy."""
    if not isinstance(schema, dict) or len(as_text(schema)) > MAX_CALLERS_CHARS:
        raise BadInput(f"output takes a JSON Schema, as an object of up to {MAX_CALLERS_CHARS:,} characters.")
    schema = {key: value for key, value in schema.items() if key not in ("$schema", "$id")} or {
        "description": "Any JSON."
    }
    for number, part in enumerate(_parts(schema)):
        if number >= MAX_CALLERS_PARTS:
            raise BadInput(f"A task's own output schema may hold {MAX_CALLERS_PARTS} objects. Simplify it.")
        if costly := _COSTLY & part.keys():
            raise BadInput(f"A task's own output schema cannot use {min(costly)}. Leave it out.")
        try:
            re2.compile(part["pattern"] if isinstance(part.get("pattern"), str) else "", _QUIET)
        except re2.error:
            raise BadInput(f"The pattern {part['pattern']!r:.80} is not in RE2's syntax. Simplify it.") from None
    check_schema(schema)
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in (part["$ref"] for part in _parts(schema) if isinstance(part.get("$ref"), str)):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError):
            raise BadInput(f"The schema refers to {reference!r:.80}, which it does not define.") from None
    return {**schema}


def check_callers(schema: JsonObject, value: Json) -> None:
    spent = 0

    def counted(keyword: str, check: Any, validator: Any, given: Any, *rest: Any) -> Any:
        nonlocal spent
        spent += 20 if keyword == "$ref" else len(given) if keyword in ("allOf", "anyOf", "oneOf") else 1
        if spent > MAX_CHECKS:
            raise ValueError("the schema and its references take too long to follow")
        return check(validator, given, *rest)

    def match(_: object, pattern: str, text: Json, __: object) -> Iterator[ValidationError]:
        if isinstance(text, str) and not re2.search(pattern, text):
            yield ValidationError(f"{text!r} does not match {pattern!r}")

    checks = Draft202012Validator.VALIDATORS | {"pattern": match}
    checker(schema, {keyword: partial(counted, keyword, check) for keyword, check in checks.items()})(value)


def checker(schema: JsonObject, keywords: Mapping[str, Any] | None = None) -> Callable[[Json], None]:
    kind = validator_for(schema, Draft202012Validator)
    if keywords:
        kind = extend(kind, keywords)  # type: ignore[no-untyped-call]
    # An empty registry, since the default one fetches any URL that a $ref names.
    validator = kind(schema, registry=Registry())

    def check(value: Json) -> None:
        try:
            error = best_match(validator.iter_errors(value))
        except Unresolvable as unresolved:
            raise ValueError(f"the schema has a broken reference: {unresolved}") from None
        except (re.error, UnknownType, TypeError, AttributeError, RecursionError, OverflowError) as broken:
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
