"""The embedded model behind OpenAI's chat API, for a cluster with no GPU."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from acc_ray.core.errors import ContextOverflow, ModelError
from acc_ray.core.models import Model
from acc_ray.core.prompts import Prompt, Reply
from acc_ray.core.values import Json, JsonObject, as_text
from acc_ray.models.embedded.generate import Embedded

MAX_BODY_BYTES = 8 * 2**20


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Part]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class _Schema(Struct):
    schema: JsonObject


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Tools(Struct):
    tools: Json = None


class _Chat(Struct):
    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)]
    response_format: _Format | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    stream: bool | None = False

    def prompt(self) -> Prompt:
        form = self.response_format or _Format("text")
        schema = form.json_schema.schema if form.json_schema else None if form.type == "text" else {"type": "object"}
        messages = [{"role": message.role, "content": message.text} for message in self.messages]
        return Prompt(messages, (), schema, (), self.max_completion_tokens or self.max_tokens, self.temperature)


class ChatApi:
    def __init__(self, names: Sequence[str], weights: str | None) -> None:
        """The one model answers to all the names."""
        self._names, self._model = names, Embedded(Model(model=weights))

    async def __call__(self, request: Request) -> Response:
        if request.url.path.endswith("/v1/models"):
            models = [{"id": name, "object": "model", "created": 0, "owned_by": "embedded"} for name in self._names]
            return JSONResponse({"object": "list", "data": models})
        if request.method != "POST" or not request.url.path.endswith("/v1/chat/completions"):
            return _error(404, "There are /v1/models and /v1/chat/completions.")
        body = bytearray()
        async for piece in request.stream():
            if len(body := body + piece) > MAX_BODY_BYTES:
                return _error(413, f"A request may have up to {MAX_BODY_BYTES:,} bytes.")
        try:
            if msgspec.json.decode(body, type=_Tools).tools:  # so an agent calls its tools under a schema
                return _error(400, "The embedded model does not support tools. Use response_format.")
            chat = msgspec.json.decode(body, type=_Chat)
            if chat.model not in self._names:
                return _error(404, f"There is no model {chat.model!r:.80}.")
            return await self._answer(chat)
        except ContextOverflow as error:
            return _error(400, f"The prompt is too long. {error}")
        except (ValueError, RecursionError, ModelError) as error:
            return _error(400, str(error))

    async def _answer(self, chat: _Chat) -> Response:
        about = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": chat.model}
        if chat.stream:
            items = self._model.stream(chat.prompt())
            events = _events(about | {"object": "chat.completion.chunk"}, await anext(items), items)
            return StreamingResponse(events, media_type="text/event-stream")
        reply = await self._model.reply(chat.prompt())
        return JSONResponse(about | {"object": "chat.completion"} | _choice("message", reply.text, reply))


async def _events(about: JsonObject, item: str | Reply, rest: AsyncIterator[str | Reply]) -> AsyncIterator[str]:
    """The first item is awaited by the caller, which can still answer an error with its status."""
    sent = 0
    while isinstance(item, str):
        yield f"data: {as_text(about | _choice('delta', item[sent:], None))}\n\n"
        sent, item = max(sent, len(item)), await anext(rest)
    yield f"data: {as_text(about | _choice('delta', item.text[sent:], item))}\n\ndata: [DONE]\n\n"


def _choice(key: str, text: str, reply: Reply | None) -> JsonObject:
    choice: JsonObject = {"index": 0, key: {"role": "assistant", "content": text}, "finish_reason": None}
    if reply is None:
        return {"choices": [choice]}
    read, written = reply.input_tokens, reply.output_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"choices": [choice | {"finish_reason": "length" if reply.truncated else "stop"}], "usage": usage}


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)
