"""Any server that speaks OpenAI's chat completions: vLLM, Llama Stack, llama.cpp, OpenAI itself."""

import os
import re
import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from yarl import URL

from acc_ray.core.errors import ContextOverflow, ModelBusy, ModelError, ModelUnavailable
from acc_ray.core.prompts import OnText, Prompt, Reply
from acc_ray.core.roles import Model
from acc_ray.core.values import JsonObject
from acc_ray.models.openai_wire import Assembly, request_body

MAX_REPLY_BYTES = 32 * 2**20
MAX_RETRY_AFTER = 3600
_OVERFLOW = re.compile(r"context[ _](length|window|size)|maximum model length|too many tokens|prompt is too long", re.I)
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|spend_limit")


class _FormatRefused(ModelError):
    pass


class OpenAICompat:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._url = URL(f"{(model.base_url or '').rstrip('/')}/chat/completions")
        self._session: aiohttp.ClientSession | None = None
        self._takes_schemas = True
        # A stream may run long, so only its silences are timed.
        self._whole = aiohttp.ClientTimeout(total=model.request_timeout_s)
        self._streamed = aiohttp.ClientTimeout(sock_connect=model.request_timeout_s, sock_read=model.request_timeout_s)

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        body = request_body(self._model, prompt, on_text is not None, self._takes_schemas)
        try:
            return await self._post(body, on_text)
        except _FormatRefused:  # the prompt holds the schema too, and every answer is checked
            self._takes_schemas = False
            return await self.reply(prompt, on_text)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = self._masked(error) or f"no answer in {self._model.request_timeout_s:g} s"
            raise ModelUnavailable(f"The model at {self._url} cannot be reached: {cause}. Is its server up?") from None
        except ValueError as error:
            raise ModelUnavailable(f"The model at {self._url} sent no usable reply: {self._masked(error)}.") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post(self, body: JsonObject, on_text: OnText | None) -> Reply:
        data, assembly = msgspec.json.encode(body), Assembly()
        timeout = self._streamed if on_text else self._whole
        async with self._http().post(self._url, data=data, timeout=timeout, allow_redirects=False) as response:
            if response.status != 200:
                raise self._failure(response, (await _read(response)).decode(errors="replace"), body)
            if on_text and response.content_type == "text/event-stream":
                async for event in _events(response):
                    if assembly.add_chunk(event):
                        on_text(assembly.text)
            else:
                assembly.add_whole(await _read(response))
        return assembly.reply(len(data))

    def _http(self) -> aiohttp.ClientSession:
        if self._session is None:
            headers = {"Content-Type": "application/json"}
            if name := self._model.api_key_env:
                if not (key := os.environ.get(name, "").strip()):
                    raise ModelError(f"{name} is not set where the agents run. Set it, and run `acc down`, `acc up`.")
                headers["Authorization"] = f"Bearer {key}"
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers=headers,
                cookie_jar=aiohttp.DummyCookieJar(),
                proxy=_proxy(self._url),
            )
        return self._session

    def _failure(self, response: aiohttp.ClientResponse, text: str, body: JsonObject) -> ModelError:
        status = response.status
        message = f"The model at {self._url} answered {status}: {self._masked(text)}"
        if status == 429 and not _OUT_OF_CREDIT.search(text):
            return ModelBusy(message, _retry_after(response))
        if status == 413 or (status in (400, 422, 500) and _OVERFLOW.search(text)):
            return ContextOverflow(message)
        if status in (400, 422) and "response_format" in body and "response_format" in text:
            return _FormatRefused(message)
        if status in (408, 409) or status >= 500:
            return ModelUnavailable(message, _retry_after(response))
        hints = {401: "api_key_env", 403: "api_key_env", 404: "the model's name, and that base_url ends in /v1"}
        return ModelError(f"{message} Check {hints[status]}." if status in hints else message)

    def _masked(self, said: object) -> str:
        """Servers echo a wrong key, errors name a proxy with its password, and this text goes into the journal."""
        text = re.sub(r"://[^/\s]{1,500}@", "://", str(said))
        key = os.environ.get(self._model.api_key_env or "", "").strip()
        return (text.replace(key, "[key]") if key else text).strip()[:500]


async def _pieces(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    while piece := await response.content.readany():
        if response.content.total_bytes > MAX_REPLY_BYTES:
            raise ModelError(f"The model's reply is over the limit of {MAX_REPLY_BYTES:,} bytes. Set max_tokens.")
        yield piece


async def _read(response: aiohttp.ClientResponse) -> bytes:
    if response.content.is_eof() and response.content.total_bytes <= MAX_REPLY_BYTES:
        return response.content.read_nowait()
    return b"".join([piece async for piece in _pieces(response)])


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of server-sent events. Chat servers put each on one line."""
    rest = b""
    async for piece in _pieces(response):
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data


def _retry_after(response: aiohttp.ClientResponse) -> float | None:
    value = response.headers.get("Retry-After", "")
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER)


def _proxy(url: URL) -> str | None:
    """Looked up once: aiohttp's own lookup takes a thread on every request."""
    local = url.host in ("localhost", "127.0.0.1", "::1")
    return None if local or proxy_bypass(url.host or "") else getproxies().get(url.scheme)
