"""A task's events as Agent Controller's envelopes."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from acc_ray.client.follow import Transcript
from acc_ray.client.task import Task
from acc_ray.core import events as ev
from acc_ray.core.prompts import messages_of
from acc_ray.core.task import TaskState, apply, begin
from acc_ray.core.values import JsonObject, as_text

VERSION = "agent-controller.dev/events/v1alpha1"
DELTA = "message.delta"


def timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def envelope(type: str, session: str, data: JsonObject, at: float | None = None) -> JsonObject:
    ts = timestamp(at or time.time())
    return {"v": 1, "type": type, "ts": ts, "sessionId": session, "data": data, "apiVersion": VERSION}


def failure(session: str, message: str) -> list[JsonObject]:
    ending = {"reason": "error", "message": message}
    return [envelope("error", session, {"message": message}), envelope("session.ended", session, ending)]


@dataclass
class Narrator:
    """The same events always give the same envelopes, so a reader can count them and come back."""

    started: JsonObject
    shows_work: bool = True
    detail: Callable[[str, str], str] = lambda reason, text: text

    async def tell(self, task: Task, wait: bool) -> AsyncIterator[JsonObject]:
        state, transcript = None, Transcript()
        async for record in task.follow(wait=wait):
            if isinstance(event := record.body, ev.TaskAccepted):
                state = begin(task.id, event)
            assert state
            assert isinstance(event, ev.TaskEvent)
            session = state.request.session or task.id
            if (text := transcript.add(event)) and not isinstance(event, ev.TaskEnded):
                yield envelope(DELTA, session, {"text": text}, record.at)
            for type, data in self._of(state, event):
                yield envelope(type, session, data, record.at)
            state = state if isinstance(event, ev.TaskAccepted) else apply(state, event)

    def _of(self, task: TaskState, event: ev.TaskEvent) -> Iterator[tuple[str, JsonObject]]:
        match event:
            case ev.TaskAccepted():
                yield "session.started", self.started | {"taskId": task.id}
            case ev.ModelReplied(usage=usage):
                why = "length" if event.truncated else "toolUse" if event.calls else "stop"
                yield "model.request", {"messageCount": len(messages_of(task))}
                yield (
                    "model.response",
                    {"tokensIn": usage.input_tokens, "tokensOut": usage.output_tokens, "finishReason": why},
                )
                for call in event.calls:
                    yield (
                        "tool.call",
                        {"toolName": call.tool, "callId": call.id, "args": call.args if self.shows_work else {}},
                    )
            case ev.ToolFinished():
                content = event.text if self.shows_work else ""
                yield "tool.result", {"callId": event.call, "isError": event.outcome != "ok", "content": content}
            case ev.DecisionRequested():
                message = f"A person must answer decision {event.id}, on {event.tool}."
                yield "warning", {"kind": event.type, "decisionId": event.id, "message": message}
            case ev.TaskEnded():
                yield from self._ending(event)

    def _ending(self, ended: ev.TaskEnded) -> Iterator[tuple[str, JsonObject]]:
        detail = self.detail(ended.reason, ended.detail)
        kind = "hallucinated_tool_call" if "tool-call markup" in ended.detail else ended.reason
        if ended.state == "completed":
            if detail:
                yield "warning", {"kind": kind, "message": detail}
            yield "message", {"role": "assistant", "text": as_text(ended.output)}
            yield "session.ended", {"reason": "completed"}
        elif ended.state == "cancelled":
            yield "session.ended", {"reason": "cancelled", "message": detail}
        else:
            message = f"The task is {ended.state} ({ended.reason}). {detail}"
            yield "error", {"kind": kind, "message": message}
            yield "session.ended", {"reason": "error", "message": message}
