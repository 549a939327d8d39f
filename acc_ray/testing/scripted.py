"""A model that says what it is told to."""

import asyncio
import inspect
import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from acc_ray.core.errors import ModelError
from acc_ray.core.prompts import OnText, Prompt, RawCall, Reply, size_of
from acc_ray.core.values import as_text


def call(tool: str, /, **arguments: object) -> RawCall:
    """A reply that calls a tool. A list of these is one reply with several calls."""
    return RawCall(tool, as_text(arguments))


def say(answer: object) -> Reply:
    """A reply of text, or of a value as JSON. Plain strings and dicts need no wrapping."""
    return Reply(as_text(answer))


class ScriptedModel:
    """Gives its replies in order, or asks one function for each.

    A reply is text, a dict, a `call`, a list of calls, an exception to raise, or a function from the prompt to one
    of these. With a `delay`, text comes word by word with that many seconds before each.
    """

    def __init__(self, replies: Iterable[object] | Callable[[Prompt], object] = (), delay: float = 0) -> None:
        self._always = replies if callable(replies) else None
        self._replies = deque([] if callable(replies) else [replies] if isinstance(replies, str) else replies)
        self._delay = delay
        self.prompts: list[Prompt] = []  # as received

    def will(self, *replies: object) -> None:
        self._replies.extend(replies)

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        self.prompts.append(prompt)
        if not self._replies and not self._always:
            raise ModelError(f"The scripted model has no reply left for call {len(self.prompts)}.")
        scripted: Any = self._replies.popleft() if self._replies else self._always
        if callable(scripted):
            scripted = scripted(prompt)
            scripted = await scripted if inspect.isawaitable(scripted) else scripted
        reply = _as_reply(scripted)
        for word in re.finditer(r"\S+", reply.text) if self._delay else ():
            await asyncio.sleep(self._delay)
            if on_text:
                on_text(reply.text[: word.end()])
        read, written = size_of(prompt.messages) // 4 + 1, len(reply.text) // 4 + 1
        return replace(reply, input_tokens=reply.input_tokens or read, output_tokens=reply.output_tokens or written)

    async def close(self) -> None:
        pass


def _as_reply(scripted: object) -> Reply:
    match scripted:
        case BaseException():
            raise scripted
        case Reply():
            return scripted
        case RawCall():
            return Reply(calls=(scripted,))
        case [RawCall(), *_]:
            return Reply(calls=tuple(each for each in scripted if isinstance(each, RawCall)))
    return say(scripted)
