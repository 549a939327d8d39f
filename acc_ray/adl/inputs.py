"""A spec's inputs, and its output file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from acc_ray.config.files import read_text
from acc_ray.core.errors import BadInput
from acc_ray.core.values import Json, as_text, parse_json
from acc_ray.journal.home import write_named

_KEY = "[A-Za-z_][A-Za-z0-9_]*"
_PLACEHOLDER = re.compile(rf"\$\{{inputs\b(?:\.({_KEY})\}})?")


def read_inputs(pairs: Sequence[str], file: Path | None) -> dict[str, str]:
    given: list[tuple[str, Json]] = []
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise BadInput(f"--input takes KEY=VALUE or KEY=@FILE, not {pair!r:.60}.")
        given.append((key, read_text(Path(value[1:])) if value.startswith("@") else value))
    return checked_inputs([*given, *(_pairs_in(file) if file else ())])


def checked_inputs(pairs: Iterable[tuple[str, Json]]) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for key, value in pairs:
        if not re.fullmatch(_KEY, key):
            raise BadInput(f"{key!r:.60} cannot name an input. Use letters, digits and _, and no digit first.")
        if key in inputs:
            raise BadInput(f"The input {key!r} is given twice. Give it once.")
        if not isinstance(value, str | int | float):
            raise BadInput(f"The input {key!r} must be text, a number or a truth value.")
        inputs[key] = as_text(value)
    return inputs


def interpolated(task: str, inputs: Mapping[str, str]) -> str:
    """In one pass, so that a value which looks like a placeholder stays as it is."""

    def value(found: re.Match[str]) -> str:
        if not found[1]:
            raise BadInput(
                f"The task has a malformed placeholder: {task[found.start() :]!r:.40}. Write ${{inputs.KEY}}."
            )
        if found[1] not in inputs:
            raise BadInput(f"The task needs the input {found[1]!r}. Give it a value.")
        return inputs[found[1]]

    if not (text := _PLACEHOLDER.sub(value, task)).strip():
        raise BadInput("With these inputs the task is empty. Give them values.")
    return text


def keys_in(task: str) -> set[str]:
    return {key for key in _PLACEHOLDER.findall(task) if key}


def write_output(path: Path, output: Json, is_json: bool) -> None:
    text = msgspec.json.format(msgspec.json.encode(output)).decode() if is_json else as_text(output)
    write_named(path, (text.removesuffix("\n") + "\n").encode())


def _pairs_in(file: Path) -> list[tuple[str, Json]]:
    text = read_text(file)
    try:
        if not isinstance(parse_json(text), dict):
            raise ValueError("it is another kind of value")
        # As pairs, so that a repeated key shows, and with numbers as they are written.
        return list(json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str))
    except ValueError as error:
        raise BadInput(f"{file} must hold one JSON object: {error}.") from None
