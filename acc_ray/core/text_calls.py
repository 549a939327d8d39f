"""Tool calls that a small model wrote as text instead of sending them as calls."""

import json
import re

from acc_ray.core.prompts import RawCall

_WRAPPING = re.compile(r"(?:[\s,;\[\]]|```(?:json)?|</?tool_call>|<\|python_tag\|>)*+")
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
