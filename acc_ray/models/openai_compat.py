"""Any server that speaks OpenAI's chat completions: vLLM, Llama Stack, llama.cpp, OpenAI itself."""

import re
from collections import deque
from contextlib import suppress

import msgspec
from yarl import URL

from acc_ray.core.errors import ModelError, NoNativeCalls
from acc_ray.core.models import Model
from acc_ray.core.prompts import OnText, Prompt, Reply, size_of
from acc_ray.core.values import JsonObject
from acc_ray.models.endpoint import Endpoint, Response, await_end, lines, read, read_json
from acc_ray.models.openai_wire import DONE, Assembly, request_body

_OF_THE_SCHEMA = re.compile(r"response_format|grammar|structured output|json schema", re.IGNORECASE)


class OpenAICompat:
    def __init__(self, model: Model) -> None:
        self._model, self._endpoint = model, Endpoint(model)
        self._url = URL(f"{model.url}/chat/completions")
        self._refused: deque[JsonObject | None] = deque(maxlen=64)  # schemas. One caller's says nothing of another's.
        self._is_reasoner = False  # one of OpenAI's, which have another name for max_tokens
        self._drops_tools: bool | None = None

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        body = request_body(self._model, prompt, on_text is not None, prompt.schema not in self._refused)
        if self._is_reasoner and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        data = msgspec.json.encode(body)

        async def take(response: Response) -> Reply:
            if prompt.tools and self._drops_tools is not False:
                await self._check_tools_were_read(response)
            assembly = Assembly()
            if on_text and "text/event-stream" in response.headers.get("Content-Type", "").lower():
                async for line in lines(response):  # chat servers put each event's data on one line
                    event = line[5:].strip() if line.startswith(b"data:") else b""
                    if event and assembly.add_chunk(event):
                        on_text(assembly.text)
                    if event == DONE:
                        await await_end(response)
                        break
            else:
                assembly.add_whole(await read(response))
            return assembly.reply(size_of(prompt.messages) if prompt.images else len(data))

        try:
            return await self._endpoint.send(self._url, data, take, stream=on_text is not None)
        except ModelError as error:
            if type(error) is not ModelError:
                raise
            if "max_tokens" in body and "max_completion_tokens" in str(error):
                self._is_reasoner = True
            elif "response_format" in body and _OF_THE_SCHEMA.search(str(error)):
                self._refused.append(prompt.schema)  # the prompt holds the schema too, and every answer is checked
            else:
                raise
        return await self.reply(prompt, on_text)

    async def close(self) -> None:
        await self._endpoint.close()

    async def _check_tools_were_read(self, response: Response) -> None:
        """llama.cpp answers as if it had been given no tools when the model's template has no place for them."""
        if self._drops_tools is None:
            drops = False
            if response.headers.get("Server") == "llama.cpp":
                url = URL(f"{self._model.url.removesuffix('/v1')}/props").with_query(model=self._model.model or "")
                with suppress(ModelError, LookupError, TypeError):  # older releases do not say, and drop none
                    props = await self._endpoint.send(url, None, read_json)
                    drops = props["chat_template_caps"]["supports_tools"] is False
            self._drops_tools = drops
        if self._drops_tools:
            raise NoNativeCalls(f"The template of {self._model} drops tools. Set tool_calls to auto or schema.")
