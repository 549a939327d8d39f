"""OpenAI's chat API. A model is a role, and a completion is a task."""

import asyncio
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.responses import Response

from acc_ray.client.follow import Transcript
from acc_ray.client.task import Task
from acc_ray.client.visit import Visit
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput, NotRunning
from acc_ray.core.results import Result
from acc_ray.core.values import JsonObject, as_text
from acc_ray.gateway.errors import body_of
from acc_ray.gateway.state import STREAM, Cursor, Key, State, Unnumbered, event_stream, json_response, visit_of

HEAD_WAITS = 10.0  # for the first words, so that the status can still say that the task waits or failed
_STATUS_OF = {"blocked": 403, "cancelled": 409, "failed": 502}


class Image(BaseModel):
    url: str


class Part(BaseModel):
    type: Literal["text", "image_url", "refusal"]
    text: str = ""
    image_url: Image | None = None


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        parts = self.content or ""
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts if part.text)


class Schema(BaseModel):
    given: Annotated[JsonObject, Field(alias="schema")] = {}


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Chat(BaseModel):
    """Sampling is the role's to set, so temperature, max_tokens, stop and the like have no effect."""

    model: str
    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    n: Literal[1] | None = None
    tools: list[Any] | None = None
    functions: list[Any] | None = None
    tool_choice: Any = None

    def as_task(self) -> tuple[str, JsonObject]:
        """The input, and the options that go with it."""
        if (self.tools or self.functions) and self.tool_choice != "none":
            raise BadInput("A role calls its own tools, behind the gate, and none of a client's. Leave `tools` out.")
        said = [message for message in self.messages if message.role in ("user", "assistant")]
        if not said or said[-1].role != "user":
            raise BadInput("The conversation must end with a message of the user's.")
        sides: list[list[str]] = [[]]  # they take turns, from the user on
        for message in said:
            sides += [[]] * ((message.role == "user") != len(sides) % 2)
            sides[-1] = [*sides[-1], message.text]
        *earlier, last = ("\n\n".join(side) for side in sides)
        options: JsonObject = {}
        if earlier:
            options["history"] = [*zip(earlier[::2], earlier[1::2], strict=True)]
        if len(said) < len(self.messages):
            wishes = (message.text for message in self.messages if message.role in ("system", "developer"))
            options["instructions"] = "\n\n".join(wishes)
        if (wanted := self.response_format) and wanted.type != "text":
            options["output"] = wanted.json_schema.given if wanted.json_schema else {"type": "object"}
        if isinstance(parts := said[-1].content, list) and (images := _images(parts)):
            return last or "(See the image.)", options | {"images": images}
        return last, options


def routes(state: State) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    def model(name: str) -> JsonObject:
        return {"id": name, "object": "model", "created": 0, "owned_by": state.team.name}

    @router.post("/chat/completions", responses=STREAM | {202: {"description": "The task waits."}})
    async def complete(request: Request, body: Chat, key: Key = None, after: Cursor = 0) -> Response:
        visit, (input, options) = visit_of(request), body.as_task()
        submission = visit.submission(body.model, input, wait=not body.stream, key=key, **options)
        if not body.stream:
            return _response(visit, await visit.run(submission, state.settings.answer_within_s), "output" in options)
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return await _stream(request, visit, await visit.submit(submission), after if key else 0, with_usage)

    @router.get("/chat/completions/{id}", responses=STREAM)
    async def retrieve(request: Request, id: str, stream: bool = False, after: Cursor = 0) -> Response:
        """As it stands, or with `stream` from its start or from Last-Event-ID on."""
        task = (visit := visit_of(request)).task(id)
        if stream:
            return await _stream(request, visit, task, after, with_usage=False)
        return _response(visit, task.peek(), task.request.output is not None)

    @router.get("/models")
    async def list_models(request: Request) -> Response:
        return json_response({"object": "list", "data": [*map(model, visit_of(request).roles())]})

    @router.get("/models/{name:path}")
    async def get_model(request: Request, name: str) -> Response:
        return json_response(model(visit_of(request).check_role(name)))

    return router


def _images(parts: Sequence[Part]) -> list[bytes]:
    urls = [part.image_url.url for part in parts if part.image_url]
    try:
        if not all(url.startswith("data:") for url in urls):
            raise ValueError
        return [b64decode(url.partition(",")[2], validate=True) for url in urls]
    except ValueError:
        raise BadInput("An image must be a data: URL in base64, since nothing is fetched.") from None


def _head(result: Result, kind: str) -> JsonObject:
    return {"id": result.task_id, "object": kind, "created": int(time.time()), "model": result.role}


def _usage(usage: ev.Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
    }


def _text(result: Result, as_json: bool) -> str:
    return as_text([result.output])[1:-1] if as_json else as_text(result.output)


def _notice(handle: JsonObject, as_json: bool) -> JsonObject:
    """Where JSON is expected it is a refusal, which no client parses as the answer."""
    why = f"waits ({handle['reason']})" if handle["state"] == "waiting" else "is not done yet"
    text = f"Task {handle['task_id']} {why}. Its answer will be at /v1/chat/completions/{handle['task_id']}."
    return {"content": None, "refusal": text} if as_json else {"content": text}


def _failure(visit: Visit, result: Result) -> tuple[int, JsonObject]:
    handle, status = visit.shown(result), 400 if result.reason == "context_overflow" else _STATUS_OF[result.state]
    message = f"Task {result.task_id} is {result.state} ({result.reason}). {handle['detail']}"
    return status, body_of(status, message) | {"acc": handle}


def _response(visit: Visit, result: Result, as_json: bool) -> Response:
    if result.state in _STATUS_OF:
        status, body = _failure(visit, result)
        return json_response(body, status, {"x-should-retry": "false"})  # a retry would repeat its effects
    body = _head(result, "chat.completion") | {"usage": _usage(result.usage)}
    if result.state == "completed":
        message, status, headers = {"content": _text(result, as_json)}, 200, None
    else:
        handle = body["acc"] = visit.shown(result)
        message, status, headers = _notice(handle, as_json), 202, {"Location": f"/v1/chat/completions/{result.task_id}"}
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": "stop"}
    return json_response(body | {"choices": [choice]}, status, headers)


async def _stream(request: Request, visit: Visit, task: Task, after: int, with_usage: bool) -> Response:
    begun, as_json = task.peek(), task.request.output is not None
    head, texts = _head(begun, "chat.completion.chunk"), _texts(task, as_json)
    first = asyncio.ensure_future(anext(texts, None))
    await asyncio.wait([first], timeout=HEAD_WAITS)
    state = task.state if first.done() and first.result() is None else "running"
    if state in _STATUS_OF:
        return _response(visit, task.peek(), as_json)

    def chunk(delta: JsonObject, finish: str | None = None) -> JsonObject:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    async def chunks() -> AsyncIterator[object]:
        side = {"role": "assistant"}
        text = await first
        while text is not None:
            yield chunk(side | {"content": text})
            side, text = {}, await anext(texts, None)
        if (result := task.peek()).state in _STATUS_OF:
            yield Unnumbered(as_text(_failure(visit, result)[1]))
            return
        if result.state == "completed":
            if side:  # it ended just after it was seen to wait
                yield chunk(side | {"content": _text(result, as_json)})
            yield Unnumbered(as_text(chunk({}, "stop")))
        else:
            notice = _notice(handle := visit.shown(result), as_json or not side)
            yield Unnumbered(as_text(chunk(side | notice, "stop") | {"acc": handle}))
        if with_usage:
            yield Unnumbered(as_text(head | {"choices": [], "usage": _usage(result.usage)}))
        yield Unnumbered("[DONE]")

    return event_stream(request, chunks(), after, 202 if state in ("waiting", "accepted") else 200)


async def _texts(task: Task, as_json: bool) -> AsyncIterator[str]:
    transcript, cursor = Transcript(), 0
    with suppress(NotRunning):  # the task is on disk, and an error would invite a second
        while True:
            async for record in task.follow(cursor, wait=False):
                cursor, event = record.seq, record.body
                if text := transcript.add(event):
                    yield as_text([event.output])[1:-1] if as_json and isinstance(event, ev.TaskEnded) else text
            if not task.events(cursor):  # else an answer came just as it began to wait
                return
