"""The chat completions format: a request from a prompt, and a reply from a response or its chunks."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from acc_ray.core.models import Model
from acc_ray.core.prompts import Message, Prompt, RawCall, Reply
from acc_ray.core.values import Json, JsonObject, as_text

DONE = b"[DONE]"


def request_body(model: Model, prompt: Prompt, stream: bool, send_schema: bool) -> JsonObject:
    body: JsonObject = {"model": model.model, "messages": prompt.messages}
    if prompt.images:
        body["messages"] = [_with_images(prompt, m) if "images" in m else m for m in prompt.messages]
    if prompt.tools:
        body["tools"] = tool_list(prompt)
    elif prompt.schema and send_schema:  # beside tools, a format would keep the model from calling them
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": prompt.schema}}
    if prompt.temperature is not None:
        body["temperature"] = prompt.temperature
    if prompt.max_tokens:
        body["max_tokens"] = prompt.max_tokens
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def tool_list(prompt: Prompt) -> list[JsonObject]:
    functions = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in prompt.tools)
    return [{"type": "function", "function": function} for function in functions]


def _with_images(prompt: Prompt, message: Message) -> Message:
    urls = (
        f"data:{image.media_type};base64,{image.base64}" for image in map(prompt.images.__getitem__, message["images"])
    )
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": message["role"], "content": [*parts, {"type": "text", "text": message["content"]}]}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Json = None  # JSON text, though some servers send the object


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    text: str = ""


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, gc=False):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Response(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Json = None


_decode = msgspec.json.Decoder(_Response).decode


@dataclass(slots=True)
class Assembly:
    """A reply as it arrives. Raises ValueError for one that is malformed, broken off or an error."""

    text: str = ""
    calls: dict[object, RawCall] = field(default_factory=dict)
    usage: _Usage | None = None
    finish: str | None = None

    def add_whole(self, data: bytes) -> None:
        if message := self._open(data):
            for index, call in enumerate(message.tool_calls or ()):
                call.index = index
            self._add(message)
            self.finish = self.finish or "stop"

    def add_chunk(self, data: bytes) -> bool:
        """Whether the text grew."""
        if data == DONE:
            self.finish = self.finish or "stop"
            return False
        length = len(self.text)
        if message := self._open(data):
            self._add(message)
        return len(self.text) > length

    def reply(self, request_bytes: int) -> Reply:
        if self.finish in (None, "abort", "error", "content_filter"):
            raise ValueError(f"it ended before the answer did (finish_reason: {self.finish})")
        calls, usage = tuple(self.calls.values()), self.usage or _Usage()
        # Budgets must hold on a server that reports no usage.
        read = usage.prompt_tokens or request_bytes // 4
        written = usage.completion_tokens or (len(self.text) + sum(len(call.arguments) for call in calls)) // 4
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return Reply(self.text, calls, abs(read), abs(written), self.finish == "length", abs(cached or 0))

    def _open(self, data: bytes) -> _Message | None:
        try:
            response = _decode(data)
        except RecursionError:
            raise ValueError("it nests too deeply") from None
        if response.error:
            raise ValueError(as_text(response.error))
        self.usage = response.usage or self.usage
        if not response.choices:
            return None
        choice = response.choices[0]
        self.finish = choice.finish_reason or self.finish
        return choice.delta or choice.message

    def _add(self, message: _Message) -> None:
        content = message.content or message.refusal or ""
        self.text += content if isinstance(content, str) else "".join(part.text for part in content)
        for call in message.tool_calls or ():
            key = call.index if call.index is not None else call.id or next(reversed(self.calls), 0)
            so_far, function = self.calls.get(key, RawCall("", "")), call.function or _Function()
            more = "" if function.arguments is None else as_text(function.arguments)
            self.calls[key] = RawCall(function.name or so_far.tool, so_far.arguments + more, call.id or so_far.ref)
