"""Anthropic's Messages API, through its SDK."""

import logging
import re
from typing import Any

import anthropic
import httpx2
from msgspec.structs import replace

from acc_ray.core.errors import ModelError
from acc_ray.core.models import Model
from acc_ray.core.prompts import OnText, Prompt, RawCall, Reply
from acc_ray.core.values import JsonObject, as_text, parse_json
from acc_ray.models import failures
from acc_ray.models.endpoint import CONNECT_TIMEOUT

DEFAULT_MAX_TOKENS = 8192  # the API wants a number
_CACHED = {"cache_control": {"type": "ephemeral"}}
# An error inside a stream comes under status 200, with only its type to go by.
_STATUS_OF = {"invalid_request_error": 400, "authentication_error": 401, "billing_error": 402, "rate_limit_error": 429}


class Anthropic:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._samples = True
        self._client: anthropic.AsyncAnthropic | None = None

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        model, request = (
            self._model,
            _request(self._model, prompt if self._samples else replace(prompt, temperature=None)),
        )
        try:
            # Always as a stream, so that only silences are timed.
            async with self._connected().messages.stream(**request) as stream:
                text = ""
                async for piece in stream.text_stream:
                    text += piece
                    if on_text:
                        on_text(text)
                return _reply(model, await stream.get_final_message())
        except anthropic.APIStatusError as error:
            if error.status_code == 400 and "extra_body" in request and "temperature" in as_text(error.body or ""):
                logging.getLogger(__name__).warning("The model %s takes no temperature, and goes without.", model)
                self._samples = False
                return await self.reply(prompt, on_text)
            status = _STATUS_OF.get(error.type or "", 500) if error.status_code == 200 else error.status_code
            raise failures.of_status(model, status, as_text(error.body or ""), error.response.headers) from None
        except (anthropic.APIConnectionError, httpx2.HTTPError) as error:
            raise failures.unreachable(model, error.__cause__ or error) from None
        except (
            anthropic.AnthropicError,
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            # The SDK does not validate what it is sent, and stumbles over garbage in any of these ways.
            raise failures.unusable(model, str(error) or "it holds no message") from None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    def _connected(self) -> anthropic.AsyncAnthropic:
        key, timeout = failures.api_key(self._model), self._model.request_timeout_s
        if self._client is None:
            self._client = anthropic.AsyncAnthropic(
                api_key=key,
                base_url=self._model.url,
                timeout=httpx2.Timeout(timeout, connect=min(CONNECT_TIMEOUT, timeout)),
                max_retries=0,
                http_client=anthropic.DefaultAsyncHttpxClient(follow_redirects=False),  # the key would follow too
            )
        self._client.api_key = key
        return self._client


def _request(model: Model, prompt: Prompt) -> dict[str, Any]:
    system, turns = _turns(prompt)
    request = {"model": model.model, "max_tokens": prompt.max_tokens or DEFAULT_MAX_TOKENS, "messages": turns}
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in prompt.tools]
    if model.prompt_cache:
        # The first mark serves all tasks of the role. The second, which costs extra, only pays if more turns follow.
        for blocks in (system or tools, turns[-1]["content"] if tools or len(turns) > 1 else []):
            if blocks:
                blocks[-1] |= _CACHED
    request |= {name: blocks for name, blocks in (("system", system), ("tools", tools)) if blocks}
    return request if prompt.temperature is None else request | {"extra_body": {"temperature": prompt.temperature}}


def _turns(prompt: Prompt) -> tuple[list[JsonObject], list[JsonObject]]:
    """Calls get fresh ids: those of another model, or of a session's earlier turn, may be malformed or repeated."""
    system: list[JsonObject] = []
    turns: list[JsonObject] = []
    ids: dict[str, str] = {}
    for position, message in enumerate(prompt.messages):
        role, text = message["role"], message["content"] or ""
        images = (prompt.images[digest] for digest in message.get("images", ()))
        blocks: list[JsonObject] = [
            {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}
            for image in images
        ]
        if role == "tool":
            role = "user"
            blocks.append({"type": "tool_result", "tool_use_id": ids[message["tool_call_id"]], "content": text})
        elif text.strip():
            blocks.append({"type": "text", "text": text})
        for number, call in enumerate(message.get("tool_calls", ())):
            ids[call["id"]] = call_id = f"toolu_{position}_{number}"
            name = re.sub(r"[^A-Za-z0-9_-]", "_", call["function"]["name"])[:64] or "_"
            arguments = parse_json(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call_id, "name": name, "input": arguments})
        if role == "system":
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return system, turns


def _reply(model: Model, message: anthropic.types.Message) -> Reply:
    if message.stop_reason is None:
        raise ValueError("it ended before the answer did")
    if message.stop_reason == "refusal":
        raise ModelError(f"The model {model} declined to answer.")
    usage = message.usage
    cache_read, cache_written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    return Reply(
        "".join(block.text for block in message.content if block.type == "text"),
        tuple(RawCall(b.name, as_text(b.input), b.id) for b in message.content if b.type == "tool_use"),
        usage.input_tokens + cache_read + cache_written,
        usage.output_tokens,
        message.stop_reason in ("max_tokens", "model_context_window_exceeded"),
        cache_read,
        cache_written,
    )
