"""Reading the YAML that people write."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode

from acc_ray.core.errors import BadInput
from acc_ray.core.spec import Spec
from acc_ray.core.values import JsonObject

MAX_BYTES = 2**20
MAX_VALUES = 100_000  # with aliases expanded
_HINTS = {
    "alias": " Put quotes around a value that starts with *.",
    r"'\t'": " Indent with spaces, not tabs.",
    "'`'": " Take out the lines of ```.",
}


def read_mapping(path: Path) -> JsonObject:
    return mapping_in(read_text(path), path)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text.encode()) > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    return text


def mapping_in(text: str, path: Path | str, as_typed: Collection[str] = ()) -> JsonObject:
    """What stands under the keys `as_typed` is text, so that 19.90 does not become 19.9."""
    try:
        yaml = YAML(typ="safe", pure=True)
        check_size(path, root := yaml.compose(text))  # first, since merge keys (<<) are expanded as values are made
        _keep_as_typed(root, as_typed, inside=False)
        found = root and yaml.constructor.construct_document(root)
    except BadInput:
        raise
    except Exception as error:  # noqa: BLE001 - odd tags and keys raise errors of any kind
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        hint = next((hint for sign, hint in _HINTS.items() if sign in str(problem)), "")
        if "\xa0" in text:
            hint += " It has no-break spaces, as text from a web page does. Type plain ones."
        raise BadInput(
            f"{path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: {problem}.{hint}"
        ) from None
    if not isinstance(found, dict | None):
        raise BadInput(f"{path} must hold lines of `key: value`, not a {type(found).__name__}.")
    return without_blanks(found or {})


def named_files(folder: Path, stem: str) -> dict[str, Path]:
    """Each `<name>/<stem>.yaml` in the folder."""
    paths = sorted(path for path in folder.glob("*/*") if path.name.lower() in (f"{stem}.yaml", f"{stem}.yml"))
    return {path.parent.name: path for path in paths}


def merged(base: JsonObject, over: JsonObject) -> JsonObject:
    """Maps merge; lists and plain values replace."""
    both = {
        key: merged(base[key], value)
        for key, value in over.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | over | both


def unused_in(spec: Spec, given: JsonObject, prefix: str = "") -> Iterator[str]:
    """The keys of ACC's that were given and have no effect here."""
    for key, value in given.items():
        if key in spec.unused_keys:
            yield prefix + key
        parsed = getattr(spec, key) if key in type(spec).model_fields else None
        pairs = (
            zip(parsed, value, strict=True)
            if isinstance(parsed, tuple) and isinstance(value, list)
            else [(parsed, value)]
        )
        for inner, inner_given in pairs:
            if isinstance(inner, Spec) and isinstance(inner_given, dict):
                yield from unused_in(inner, inner_given, f"{prefix}{key}.")


def without_blanks(mapping: dict[Any, Any]) -> JsonObject:
    """A key with nothing after it is as good as absent. Schemas and conditions may hold a real null."""
    return {
        str(key): without_blanks(value) if isinstance(value, dict) and key not in ("output", "outputSchema") else value
        for key, value in mapping.items()
        if value is not None
    }


def check_size(path: Path | str, document: object) -> None:
    level, count = [document], 0
    for _ in range(64):
        inner: list[object] = []
        for value in level:
            inner += _inside(value)
            if count + len(inner) > MAX_VALUES:
                raise BadInput(f"{path} holds more than {MAX_VALUES:,} values once its aliases are expanded.")
        if not inner:
            return
        level, count = inner, count + len(inner)
    raise BadInput(f"{path} nests deeper than 64 levels.")


def _inside(value: object) -> Iterable[object]:
    match value:
        case dict():
            return value.values()
        case MappingNode():
            return chain.from_iterable(value.value)
        case SequenceNode():
            return list(value.value)
    return value if isinstance(value, list) else ()


def _keep_as_typed(node: object, keys: Collection[str], inside: bool) -> None:
    if isinstance(node, MappingNode) and keys:
        for key, value in node.value:
            _keep_as_typed(value, keys, key.value in keys)
    elif isinstance(node, SequenceNode) and inside:
        for value in node.value:
            _keep_as_typed(value, keys, inside)
    elif isinstance(node, ScalarNode) and inside and not str(node.tag).endswith(":null"):
        node.tag = "tag:yaml.org,2002:str"
