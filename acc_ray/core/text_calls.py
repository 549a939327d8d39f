"""Tool calls that a small model wrote as text instead of sending them as calls."""

import json
import re
from collections.abc import Sequence
from itertools import islice

from acc_ray.core.markup import OPENING, without_code
from acc_ray.core.mcp import local_name
from acc_ray.core.prompts import RawCall
from acc_ray.core.proposals import proposal_in
from acc_ray.core.roles import PinnedRole, ask_tool

_WRAPPING = re.compile(r"(?:[\s,;\[\]]|```(?:json)?|</?tool_call>|<\|python_tag\|>)*+")
_MARKER = re.compile(r"\[(?:SKILL: *(?P<skill>[\w-]+)|MCP: *(?P<server>[\w-]+)\.(?P<tool>[\w./-]+)) *(?=[{\]])")
_MAYBE_MARKER = re.compile(r"\[(?:SKILL|MCP|ROUTE|DELEGATE|PROPOSE_[A-Z_]+):|\[[A-Z_]{0,19}$|<[\w:]{0,40}$")
_TEAM_MARKER = re.compile(
    r"\[(ROUTE|DELEGATE|PROPOSE_ROUTE|PROPOSE_SPAWN|PROPOSE_ROLE_UPDATE|PROPOSE_INFUSE): *"
    r"([\w/-]+|@[\w/-]+(?:@[\w.^~<>=*, -]{1,60})?) *"
    r"(?::((?:[^\[\]\n]|\[[^\[\]\n]{0,80}\]){0,4000}))?\]"
)
MAX_CALLS_PER_REPLY = 128
_decode = json.JSONDecoder().raw_decode


def recover_calls(text: str) -> tuple[RawCall, ...]:
    """The calls in a reply that holds nothing else. Prose that only mentions a call is an answer."""
    calls, position = [], _skip_wrapping(text, 0)
    while position < len(text):
        if text[position] != "{":
            return ()
        try:
            found, end = _decode(text, position)
        except (ValueError, RecursionError):
            return ()
        match found:
            case {"name": str(tool), "arguments": dict(args)} | {"name": str(tool), "parameters": dict(args)}:
                calls.append(RawCall(tool.encode(errors="replace").decode(), json.dumps(args)))
            case _:
                return ()
        position = _skip_wrapping(text, end)
    return tuple(calls)


def take_markers(text: str, read: Sequence[str]) -> tuple[str, tuple[RawCall, ...]]:
    """The text without ACC's `[SKILL: id {...}]` and `[MCP: server.tool {...}]`, and their calls.

    A marker that stands in a text which the model has read is a quotation, and one in code amid prose is an example.
    """
    kept, calls, position, prose = [], [], 0, without_code(text)
    for marker in islice(_MARKER.finditer(text), MAX_CALLS_PER_REPLY + 1):
        if marker.start() < position:
            continue
        arguments, end = _marker_arguments(text, marker.end())
        if _is_quoted(text[marker.start() : end], marker.start(), prose, read):
            kept.append(text[position:end])
        else:
            kept.append(text[position : marker.start()])
            calls.append(RawCall(marker["skill"] or local_name(marker["server"], marker["tool"]), arguments))
        position = end
    return ("".join([*kept, text[position:]]).strip() if calls else text), tuple(calls)


def take_team_markers(text: str, read: Sequence[str], role: PinnedRole, given: str) -> tuple[str, list[RawCall]]:
    """The same for proposals, and for ROUTE and DELEGATE, of which the first counts and stands alone."""
    calls, rest, prose = [], text, without_code(text)
    for marker in islice(_TEAM_MARKER.finditer(text), MAX_CALLS_PER_REPLY + 1):
        kind, to, words = marker.groups("")
        if _is_quoted(marker[0], marker.start(), prose, read):
            continue
        if kind == "DELEGATE":
            to = next((name for name in role.handed_to if name.startswith(f"{to}/")), to)
        if (hands_on := kind.endswith(("ROUTE", "DELEGATE"))) and role.handed_to:
            return "", [RawCall(ask_tool(to), json.dumps({"task": given}), routes=True)]
        if not hands_on and role.proposes:
            tool, arguments = proposal_in(kind, to, words)
            calls.append(RawCall(tool, json.dumps(arguments)))
            rest = rest.replace(marker[0], "", 1).strip()
    return rest, calls


def _is_quoted(marker: str, start: int, prose: str, read: Sequence[str]) -> bool:
    is_example, escaped = prose[start] == " " and not prose.isspace(), json.dumps(marker, ensure_ascii=False)[1:-1]
    return is_example or any(marker in source or escaped in source for source in read)


def _marker_arguments(text: str, start: int) -> tuple[str, int]:
    """Bad JSON is passed on as it is, and fails its own call only."""
    try:
        end = _decode(text, start)[1]
    except (ValueError, RecursionError):
        end = start
    bracket = re.compile(r"\]|$", re.MULTILINE).search(text, end)
    assert bracket
    return text[start : bracket.start()], bracket.end()


def before_markup(text: str) -> str:
    """As much of an unfinished reply as is surely neither a marker nor invented markup."""
    starts = [found.start() for pattern in (_MAYBE_MARKER, OPENING) if (found := pattern.search(text))]
    return text[: min(starts)].rstrip() if starts else text


def may_become_calls(text: str) -> bool:
    """Whether a reply that starts so might turn out to be calls, and so should not be streamed yet."""
    rest = text[_skip_wrapping(text, 0) :]
    return rest.startswith("{") or any(
        mark.startswith(rest) for mark in ("```", "json", "<tool_call>", "<|python_tag|>")
    )


def _skip_wrapping(text: str, position: int) -> int:
    skipped = _WRAPPING.match(text, position)
    assert skipped
    return skipped.end()
