"""JSON values: their limits, their text and their digests."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec
from pydantic import BaseModel

from acc_ray.core.errors import BadInput

Json = Any
JsonObject = dict[str, Any]

MAX_DEPTH = 64
MAX_INPUT_BYTES = 4 * 2**20
MAX_NAME_CHARS = 256


def digest_of(value: Json) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def words_of(value: Json) -> str:
    """Every key and value, one a line, free of the escapes behind which JSON would hide text from a pattern."""
    if isinstance(value, dict):
        return "\n".join(f"{key}\n{words_of(inner)}" for key, inner in value.items())
    return "\n".join(map(words_of, value)) if isinstance(value, list) else as_text(value)


def map_text(change: Callable[[str], str], value: Json) -> Json:
    """The value with every string in it changed, keys too."""
    if isinstance(value, dict):
        return {map_text(change, key): map_text(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_text(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def parse_json(text: str | bytes) -> Json:
    """Raises ValueError for text that is not JSON, or that nests past the limit."""
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise ValueError(f"JSON nests deeper than {MAX_DEPTH} levels") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return value
    raise ValueError(f"JSON nests deeper than {MAX_DEPTH} levels")


def is_blank(value: Json) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def checked_input(value: object) -> Json:
    """A task's input, exactly as the journal will give it back."""
    try:
        encoded = msgspec.json.encode(value, enc_hook=plain)
        if len(encoded) > MAX_INPUT_BYTES:
            raise ValueError(f"it has {len(encoded):,} bytes, and the limit is {MAX_INPUT_BYTES:,}")
        stored = value if type(value) is str else parse_json(encoded)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"The input cannot be used: {error}. Pass text or a JSON value within the limits.") from None
    if is_blank(stored):
        raise BadInput("The input is empty. Pass text or a JSON value.")
    return stored


def plain(value: object) -> Json:
    """The hook by which msgspec encodes a pydantic object."""
    if not isinstance(value, BaseModel):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return value.model_dump(mode="json", by_alias=True)


def checked_name(what: str, name: object) -> str:
    if isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and name.isprintable():
        return name
    raise BadInput(f"The {what} must be 1 to {MAX_NAME_CHARS} printable characters, not {name!r:.80}.")


def checked_seconds(what: str, seconds: object) -> float:
    if isinstance(seconds, int | float) and not isinstance(seconds, bool) and 0 < seconds <= 10**8:
        return float(seconds)
    raise BadInput(f"{what} takes a number of seconds above 0, not {seconds!r:.40}.")
