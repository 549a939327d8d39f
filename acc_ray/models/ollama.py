"""Ollama's own API. Its OpenAI-style route ignores the size of the window, and cuts long prompts without a word."""

import msgspec
from msgspec import Struct
from yarl import URL

from acc_ray.core.errors import ContextOverflow, ModelError
from acc_ray.core.models import OLLAMA_WINDOW, Model
from acc_ray.core.prompts import Message, OnText, Prompt, RawCall, Reply
from acc_ray.core.values import Json, JsonObject, as_text, parse_json
from acc_ray.models.endpoint import Endpoint, Response, lines, read_json
from acc_ray.models.openai_wire import tool_list


class _Function(Struct):
    name: str = ""
    arguments: Json = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    content: str = ""
    tool_calls: list[_Call] | None = None


class _Chunk(Struct):
    message: _Message = msgspec.field(default_factory=_Message)
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Json = None


class Ollama:
    def __init__(self, model: Model) -> None:
        self._model, self._endpoint, self._api = model, Endpoint(model), URL(f"{model.url}/api")
        self._window = model.window or OLLAMA_WINDOW
        self._sees = False

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        if prompt.images and not self._sees:
            await self._check_vision()

        async def take(response: Response) -> Reply:
            text, calls = "", list[RawCall]()
            async for line in lines(response):
                chunk = msgspec.convert(parse_json(line or b"{}"), _Chunk)
                if chunk.error:
                    raise ValueError(as_text(chunk.error))
                text += chunk.message.content
                for call in chunk.message.tool_calls or ():
                    calls.append(RawCall(call.function.name, as_text(call.function.arguments or {}), call.id))
                if chunk.done:
                    read, written = abs(chunk.prompt_eval_count), abs(chunk.eval_count)
                    self._check_all_was_read(prompt, read)
                    return Reply(text, tuple(calls), read, written, chunk.done_reason == "length")
                if on_text and chunk.message.content:
                    on_text(text)
            raise ValueError("it ended before the answer did")

        # Always as a stream: on a slow machine a whole reply can take longer than any timeout should be.
        return await self._endpoint.send(self._api / "chat", msgspec.json.encode(self._body(prompt)), take, stream=True)

    async def installed(self) -> list[str]:
        """The models that can chat."""
        match await self._endpoint.send(self._api / "tags", None, read_json):
            case {"models": list(models)}:
                names = (model.get("name") for model in models if isinstance(model, dict))
                return [name for name in names if isinstance(name, str) and "embed" not in name]
        return []

    async def close(self) -> None:
        await self._endpoint.close()

    def _body(self, prompt: Prompt) -> JsonObject:
        options = {"num_ctx": self._window, "temperature": prompt.temperature, "num_predict": prompt.max_tokens}
        body = {
            "model": self._model.model,
            "messages": _messages(prompt),
            "options": {name: value for name, value in options.items() if value is not None},
            "truncate": False,
            "shift": False,
        }
        if prompt.tools:
            return body | {"tools": tool_list(prompt)}
        return body | {"format": prompt.schema} if prompt.schema else body

    def _check_all_was_read(self, prompt: Prompt, tokens: int) -> None:
        """Some releases cut all the same: to the window, to half of it, or by whole messages."""
        chars = sum(len(" ".join((message["content"] or "").split())) for message in prompt.messages)
        halved = abs(tokens - self._window / 2) <= 8 and chars > tokens * 5.5
        if tokens >= self._window or halved or (chars > self._window * 2 and 0 < tokens < chars / 8):
            raise ContextOverflow(
                f"Ollama cut the prompt: of {chars:,} characters it read {tokens:,} tokens, "
                f"in a window of {self._window:,}."
            )

    async def _check_vision(self) -> None:
        """A model that cannot see would answer all the same."""
        match await self._endpoint.send(
            self._api / "show", msgspec.json.encode({"model": self._model.model}), read_json
        ):
            case {"capabilities": list(capabilities)} if "vision" not in capabilities:
                raise ModelError(f"The model {self._model} cannot see images. Give the role one that can.")
        self._sees = True


def _messages(prompt: Prompt) -> list[Message]:
    messages: list[Message] = []
    tool_of: dict[str, str] = {}
    for given in prompt.messages:
        messages.append(message := given | {"content": given["content"] or ""})
        if "images" in given:
            message["images"] = [prompt.images[digest].base64 for digest in given["images"]]
        if calls := given.get("tool_calls"):
            tool_of = {call["id"]: call["function"]["name"] for call in calls}
            message["tool_calls"] = [
                {"id": c["id"], "function": c["function"] | {"arguments": parse_json(c["function"]["arguments"])}}
                for c in calls
            ]
        if given["role"] == "tool":
            message["tool_name"] = tool_of[given["tool_call_id"]]
    return messages
