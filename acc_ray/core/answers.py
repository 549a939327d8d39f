"""Whether a role's answers come from a closed set, as a reflex needs."""

import re

import msgspec

from acc_ray.core.values import Json, JsonObject, parse_json

MAX_DEPTH = 8


def is_closed(schema: Json, root: JsonObject | None = None, depth: int = 0) -> bool:
    """An enum or a truth value, a choice among those, or an object of nothing else."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return False
    root = root or schema
    if "enum" in schema or "const" in schema or schema.get("type") in ("boolean", "null"):
        return True
    if "$ref" in schema:
        inner = [_referred(schema, root)]
    else:
        inner = schema.get("anyOf") or schema.get("oneOf") or [*schema.get("properties", {}).values()]
    is_open_object = schema.get("additionalProperties", False) is not False
    return bool(inner) and not is_open_object and all(is_closed(each, root, depth + 1) for each in inner)


def is_among(value: Json, schema: Json, root: JsonObject) -> bool:
    """Whether the value is one of a closed schema's, with no key beyond those that it declares."""
    if "enum" in schema or "const" in schema:
        return value in schema.get("enum", [schema.get("const")])
    if schema.get("type") in ("boolean", "null"):
        return isinstance(value, bool) if schema["type"] == "boolean" else value is None
    if options := [_referred(schema, root)] if "$ref" in schema else schema.get("anyOf") or schema.get("oneOf"):
        return any(is_among(value, option, root) for option in options)
    fields = schema["properties"]
    return isinstance(value, dict) and all(key in fields and is_among(value[key], fields[key], root) for key in value)


def _referred(schema: JsonObject, root: JsonObject) -> Json:
    return root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))


def answer_in(text: str, schema: JsonObject | None) -> Json:
    """Raises ValueError."""
    return text if schema is None else parse_json(json_in(text, schema))


def json_in(text: str, schema: JsonObject) -> str:
    text = (
        fenced[1].strip()
        if (fenced := re.fullmatch(r"```(?:json)?\n(.*)```", text.strip(), re.DOTALL))
        else text.strip()
    )
    wants_text = schema.get("type") == "string" or text in schema.get("enum", ())
    return msgspec.json.encode(text).decode() if wants_text and not text.startswith('"') else text
