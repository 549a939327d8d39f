"""Changing one key of a YAML file in its text, so that every other line and each comment stay as they are."""

import json
import re
from collections.abc import Sequence

import yaml
from yaml import MappingNode, Node

from acc_ray.core.errors import BadInput
from acc_ray.core.values import Json


def with_key(text: str, path: Sequence[str], value: Json) -> str:
    written, newline = _one_line(value), "\r\n" if "\r\n" in text else "\n"
    holder, entry, rest = _deepest(text, path)
    if entry and not rest:
        start, end = entry[0].end_mark.index, _end(entry[1])
        return f"{text[:start]}: {written}{text[end:]}" if end > start else text
    if entry:  # a key with nothing after it, or with a plain value
        text = text[: entry[0].end_mark.index] + ":" + text[_end(entry[1]) :]
    if holder and holder.flow_style:
        at = entry[0].end_mark.index + 1 if entry else holder.start_mark.index + 1
        inner = "".join(f"{{{_one_line(key)}: " for key in rest) + written + "}" * len(rest)
        return text[:at] + (f" {inner}" if entry else inner[1:-1] + ", " * bool(holder.value)) + text[at:]
    indent = (holder.value[0][0].start_mark.column if holder else 0) + 2 * bool(entry)
    at = _line_end(text, entry[0].end_mark.index if entry else _end(holder) if holder else len(text.rstrip("\r\n")))
    lines = newline.join(f"{' ' * (indent + 2 * depth)}{_one_line(key)}:" for depth, key in enumerate(rest))
    return f"{text[:at]}{newline * bool(at)}{lines} {written}{text[at:] or newline}"


def without_key(text: str, path: Sequence[str]) -> str:
    holder, entry, rest = _deepest(text, path)
    if rest or not (holder and entry):
        return text
    start, end = entry[0].start_mark.index, _end(entry[1])
    if holder.flow_style:
        return text[:start] + re.sub(r"^\s*,\s*", "", text[end:])
    after = re.sub(r"^\r?\n", "", text[_line_end(text, end) :])
    return text[: text.rfind("\n", 0, start) + 1] + after


def nested(path: Sequence[str], value: Json) -> Json:
    return {path[0]: nested(path[1:], value)} if path else value


def _deepest(text: str, path: Sequence[str]) -> tuple[MappingNode | None, tuple[Node, Node] | None, Sequence[str]]:
    """The last mapping on the path, its entry for the next key if it has one, and the keys that are left."""
    try:
        holder = yaml.compose(text, yaml.SafeLoader)  # whose marks, unlike ruamel's, stay by an empty value's key
    except yaml.YAMLError:
        raise BadInput("Put quotes around the URLs and other such values inside the file's { }.") from None
    if not isinstance(holder, MappingNode):
        return None, None, path
    while entry := next((each for each in holder.value if each[0].value == path[0]), None):
        if not (path := path[1:]) or not isinstance(entry[1], MappingNode):
            break
        holder = entry[1]
    return holder, entry, path


def _end(node: Node) -> int:
    """A block's own mark lies past the comments that follow it."""
    if isinstance(node.value, list) and node.value and not getattr(node, "flow_style", False):
        return _end(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])
    mark = node.end_mark
    is_block = getattr(node, "style", None) in ("|", ">")
    return len(str(mark.buffer)[: mark.index].rstrip()) if is_block else int(mark.index)


def _line_end(text: str, at: int) -> int:
    return at + len(re.split(r"\r?\n", text[at:], maxsplit=1)[0])


def _one_line(value: Json) -> str:
    is_plain = (
        isinstance(value, str) and re.fullmatch(r"[A-Za-z]([\w./:-]*\w)?", value) and yaml.safe_load(value) == value
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, default=str)
