"""A2A's operations, behind the official SDK's bindings. A context is a session."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from uuid import uuid4

from a2a import types as pb
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.utils import errors as refusals
from a2a.utils import task as paging
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE, INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES
from google.protobuf.json_format import MessageToDict, ParseDict

from acc_ray.client.follow import Transcript
from acc_ray.client.task import Task
from acc_ray.client.visit import Visit
from acc_ray.core import events as ev
from acc_ray.core.errors import BadInput
from acc_ray.core.results import result_of
from acc_ray.core.values import Json, as_text, digest_of
from acc_ray.gateway.cards import IMAGE_TYPES, TEXT_TYPES, card_of
from acc_ray.gateway.errors import explained
from acc_ray.gateway.state import State, visit_of, while_admitted
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.watcher import needs_a_person

ANSWER = "answer"
_STATE_OF = {
    "accepted": pb.TaskState.TASK_STATE_SUBMITTED,
    "running": pb.TaskState.TASK_STATE_WORKING,
    "waiting": pb.TaskState.TASK_STATE_WORKING,
    "completed": pb.TaskState.TASK_STATE_COMPLETED,
    "failed": pb.TaskState.TASK_STATE_FAILED,
    "blocked": pb.TaskState.TASK_STATE_REJECTED,
    "cancelled": pb.TaskState.TASK_STATE_CANCELED,
}


@contextmanager
def _visiting(context: ServerCallContext) -> Iterator[Visit]:
    """The SDK would send any other error's text to the caller."""
    try:
        yield visit_of(context.state["request"])
    except refusals.A2AError:
        raise
    except Exception as error:  # noqa: BLE001
        status, message = explained(error)
        raise (refusals.InvalidParamsError if status < 500 else refusals.InternalError)(message) from None


class Handler(RequestHandler):
    def __init__(self, state: State) -> None:
        self._state, self._journal = state, state.channel.journal

    @validate_request_params
    async def on_message_send(self, params: pb.SendMessageRequest, context: ServerCallContext) -> pb.Task:
        with _visiting(context) as visit:
            submission = self._submission(visit, params, context, wait=not params.configuration.return_immediately)
            await (
                visit.run(submission, self._state.settings.answer_within_s)
                if submission.wait
                else visit.submit(submission)
            )
            return paging.apply_history_length(self._shown(visit, submission.task_id), params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: pb.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _visiting(context) as visit:
            task = await visit.submit(self._submission(visit, params, context, wait=False))
            first = paging.apply_history_length(self._shown(visit, task.id), params.configuration)
            if first.status.state != pb.TaskState.TASK_STATE_SUBMITTED:  # it was quick, and the events tell the rest
                first.ClearField("artifacts")
                first.status.CopyFrom(pb.TaskStatus(state=_STATE_OF["running"], timestamp=first.status.timestamp))
            async for event in while_admitted(context.state["request"], self._events(visit, task, first, wait=False)):
                yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: pb.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _visiting(context) as visit:
            task = _task(visit, params.id)
            if (first := self._shown(visit, task.id)).status.state in TERMINAL_TASK_STATES:
                raise refusals.UnsupportedOperationError("The task has ended. Get it instead.")
            async for event in while_admitted(context.state["request"], self._events(visit, task, first, wait=True)):
                yield event

    @validate_request_params
    async def on_get_task(self, params: pb.GetTaskRequest, context: ServerCallContext) -> pb.Task:
        with _visiting(context) as visit:
            paging.validate_history_length(params)
            return paging.apply_history_length(self._shown(visit, _task(visit, params.id).id), params)

    @validate_request_params
    async def on_cancel_task(self, params: pb.CancelTaskRequest, context: ServerCallContext) -> pb.Task:
        with _visiting(context) as visit:
            if (task := _task(visit, params.id)).state in ev.ENDED:
                raise refusals.TaskNotCancelableError
            await task.acancel(visit.caller.principal)
            return self._shown(visit, task.id)

    @validate_request_params
    async def on_list_tasks(self, params: pb.ListTasksRequest, context: ServerCallContext) -> pb.ListTasksResponse:
        with _visiting(context) as visit:
            return await asyncio.to_thread(self._page, visit, params)

    async def on_get_extended_agent_card(
        self, params: pb.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> pb.AgentCard:
        with _visiting(context) as visit:
            return card_of(self._state, context.state["request"], visit.roles())

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise refusals.PushNotificationNotSupportedError  # a caller must not be able to aim the gateway at a URL

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    def _submission(
        self, visit: Visit, params: pb.SendMessageRequest, context: ServerCallContext, wait: bool
    ) -> Submission:
        message = params.message
        paging.validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise refusals.PushNotificationNotSupportedError
        if message.task_id:
            if message.context_id not in ("", self._shown(visit, _task(visit, message.task_id).id).context_id):
                raise refusals.InvalidParamsError("That task is of another context.")
            raise refusals.UnsupportedOperationError(
                "A task takes one message. Send the next with its contextId alone."
            )
        key = context.state["headers"].get("idempotency-key")
        session = message.context_id or (f"c-{digest_of([visit.caller.principal, key])[:32]}" if key else str(uuid4()))
        named = (MessageToDict(params.metadata) | MessageToDict(message.metadata)).get("role") or params.tenant
        earlier = (row.role for row in (visit.rows(session, 1) if message.context_id else ()))
        role = str(named or next(earlier, None) or self._state.default_role(visit))
        input, images = _read(message)
        return visit.submission(role, input, wait=wait, key=key, session=session, images=images)

    def _state_of(self, row: TaskRow) -> pb.TaskState:
        is_stuck = row.state == "waiting" and needs_a_person(self._journal, row, self._journal.head().control)
        return pb.TaskState.TASK_STATE_AUTH_REQUIRED if is_stuck else _STATE_OF[row.state]

    def _shown(self, visit: Visit, id: str) -> pb.Task:
        (row,), task = (
            self._journal.task_rows([visit.task(id).id]),
            self._journal.task(id),
        )  # the row first, so an ending has its output
        where = {"task_id": id, "context_id": row.session or id}
        asked = pb.Message(message_id=f"{id}.in", role=pb.Role.ROLE_USER, parts=[_part(task.request.input)], **where)
        shown = pb.Task(id=id, context_id=where["context_id"], history=[asked], status={"state": self._state_of(row)})
        shown.status.timestamp.FromMilliseconds(_millis(row))
        if row.state == "completed":
            shown.artifacts.append(pb.Artifact(artifact_id=ANSWER, parts=[_part(result_of(task).output)]))
        elif row.ended_at or shown.status.state in INTERRUPTED_TASK_STATES:
            handle = visit.shown(result_of(task))
            text = " ".join(["The task is {state} ({reason}). {detail}".format(**handle), *handle["decisions"]])
            said = pb.Message(
                message_id=f"{id}.{row.state}", role=pb.Role.ROLE_AGENT, parts=[_part(text.strip())], **where
            )
            shown.status.message.CopyFrom(said)
        return shown

    async def _events(self, visit: Visit, task: Task, first: pb.Task, wait: bool) -> AsyncGenerator[Event]:
        """The last piece replaces those before it, since a reply may start over."""
        where: dict[str, Any] = {"task_id": task.id, "context_id": first.context_id}
        transcript, is_more, told = Transcript(), False, first.status.state
        yield first
        async for record in task.follow(wait=wait):
            if (text := transcript.add(record.body)) and not isinstance(record.body, ev.TaskEnded):
                piece = pb.Artifact(artifact_id=ANSWER, parts=[pb.Part(text=text)])
                yield pb.TaskArtifactUpdateEvent(artifact=piece, append=is_more, **where)
                is_more = True
            elif wait and isinstance(record.body, ev.TaskParked | ev.TaskClaimed):
                status = self._shown(visit, task.id).status
                if status.state not in (told, *TERMINAL_TASK_STATES):
                    yield pb.TaskStatusUpdateEvent(status=status, **where)
                told = status.state
        last = self._shown(visit, task.id)
        for artifact in last.artifacts:
            yield pb.TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True, **where)
        yield pb.TaskStatusUpdateEvent(status=last.status, **where)

    def _page(self, visit: Visit, params: pb.ListTasksRequest) -> pb.ListTasksResponse:
        paging.validate_history_length(params)
        paging.validate_page_size(
            size := params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
        )
        since = params.status_timestamp_after.ToMilliseconds()
        rows = visit.rows(params.context_id or None, sys.maxsize)
        keys = sorted(
            (
                (_millis(row), row.id)
                for row in rows
                if _millis(row) >= since and params.status in (0, self._state_of(row))
            ),
            reverse=True,
        )
        left = keys
        if params.page_token:
            if not (cursor := paging.decode_list_tasks_cursor(params.page_token)):
                raise refusals.InvalidParamsError("That is no page token of ours.")
            left = [key for key in keys if key < (cursor.timestamp_ns or 0, cursor.task_id)]
        tasks = [paging.apply_history_length(self._shown(visit, id), params) for _, id in left[:size]]
        for task in () if params.include_artifacts else tasks:
            task.ClearField("artifacts")
        token = paging.encode_list_tasks_cursor(paging.ListTasksCursor(*left[size - 1])) if len(left) > size else ""
        return pb.ListTasksResponse(tasks=tasks, next_page_token=token, page_size=size, total_size=len(keys))


def _task(visit: Visit, id: str) -> Task:
    try:
        return visit.task(id)
    except BadInput:
        raise refusals.TaskNotFoundError from None


def _millis(row: TaskRow) -> int:
    return int((row.ended_at or row.created_at) * 1000)


def _part(value: Json) -> pb.Part:
    part: pb.Part = pb.Part(text=value) if isinstance(value, str) else ParseDict({"data": value}, pb.Part())
    return part


def _read(message: pb.Message) -> tuple[Json, list[bytes]]:
    values, images = list[Json](), list[bytes]()
    for part in message.parts:
        kind, media_type = part.WhichOneof("content"), part.media_type.partition(";")[0].lower()
        if kind == "raw" and media_type in IMAGE_TYPES:
            images.append(part.raw)
        elif kind in (None, "url") or not (
            media_type.startswith("text/") or media_type in TEXT_TYPES or not (media_type or kind == "raw")
        ):
            raise refusals.ContentTypeNotSupportedError("Send text, JSON or an image's bytes. No URL is fetched.")
        else:
            values.append(
                part.raw.decode()
                if kind == "raw"
                else part.text
                if kind == "text"
                else _whole(MessageToDict(part.data))
            )
    return values[0] if len(values) == 1 else "\n\n".join(map(as_text, values)) or "(See the image.)", images


def _whole(value: Json) -> Json:
    """Protocol Buffers hold every number as a float."""
    if isinstance(value, dict):
        return {key: _whole(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [*map(_whole, value)]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
