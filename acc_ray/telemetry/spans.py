"""A task's events as spans, in version 1.41 of OpenTelemetry's GenAI conventions. All their names are in this file.

The spans are written straight into OTLP's messages, since the SDK's own objects would cost more than the task did.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from acc_ray.core import events as ev
from acc_ray.core.telemetry import Tracing
from acc_ray.core.values import Json, as_text
from acc_ray.telemetry.context import Places, is_sampled

SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.0"
MAX_CONTENT_CHARS = 16_000
_PROVIDERS = {"openai_compat": "openai"}
Attributes = dict[str, str | int | None]


class Spans:
    """One request's worth."""

    def __init__(self, tracing: Tracing, collective: str, places: Places) -> None:
        self._tracing, self._places = tracing, places
        self.request = ExportTraceServiceRequest()
        of_resource = self.request.resource_spans.add()
        of_resource.resource.attributes.extend(_pairs({**tracing.resource, "acc.collective": collective}))
        of_scope = of_resource.scope_spans.add(schema_url=SCHEMA_URL)
        of_scope.scope.name = "acc-ray"
        self._spans = of_scope.spans
        self.content_chars = 0

    def __len__(self) -> int:
        return len(self._spans)

    def add_attempt(self, records: Sequence[ev.Record]) -> None:
        """A task's events up to one of its endings. An attempt after a retry is a span beside the first."""
        task_id, accepted, last = records[0].task_id, records[0].body, records[-1]
        assert task_id and isinstance(accepted, ev.TaskAccepted) and isinstance(last.body, ev.TaskEnded)
        place = self._places.of(task_id, accepted)
        if accepted.request.standing or not is_sampled(place, self._tracing):
            return
        first = max((n for n, record in enumerate(records) if type(record.body) is ev.TaskRetried), default=0)
        own, began = self._places.span_id(task_id, last.seq if first else 0), records[first].at
        self._trace, self._began, self._ended = place.trace, began, last.at
        self._add(own, place.parent, began, last.at, *self._task(task_id, accepted.request, last.body))
        calls: dict[str, ev.Call] = {}
        begun: dict[str, ev.Record] = {}  # calls and decisions
        for number, record in enumerate(records):
            part, start, end = None, record.at, record.at
            match event := record.body:
                case ev.ModelReplied():
                    calls.update((call.id, call) for call in event.calls)
                    part, start, end = self._chat(event), event.ruling.at, event.ruling.at + event.usage.seconds
                case ev.Escalated(call=call):
                    calls[call.id] = call
                case ev.ToolIntended(call=name) | ev.DecisionRequested(id=name):
                    begun[name] = record
                case ev.ToolFinished() if event.call in calls:
                    part, start = self._tool(calls[event.call], event), begun.get(event.call, record).at
                    end = start + event.seconds if event.seconds else end
                case ev.DecisionAnswered() if event.id in begun:
                    part, start = _decision(begun[event.id].body, event), begun[event.id].at
            if part and number >= first:
                self._add(self._places.span_id(task_id, record.seq), own, start, end, *part)

    def _task(self, task_id: str, request: ev.Request, ended: ev.TaskEnded) -> tuple[str, Any, Attributes]:
        operation, name = ("invoke_workflow", "plan") if request.plan else ("invoke_agent", request.role)
        name = str(request.plan.get("plan_id") or name) if request.plan else name
        attributes: Attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.workflow.name" if request.plan else "gen_ai.agent.name": name,
            "gen_ai.provider.name": "acc-ray",
            "gen_ai.conversation.id": request.session,
            "acc.task.id": task_id,
            "acc.task.state": ended.state,
            "acc.task.source": ended.source,
            "acc.plan.step": request.step or None,
            "error.type": None if ended.state == "completed" else ended.reason,
        }
        if self._tracing.content:
            attributes["gen_ai.input.messages"] = self._message("user", request.input)
            attributes["gen_ai.output.messages"] = self._message("assistant", ended.output)
        return f"{operation} {name}", Span.SPAN_KIND_CLIENT if "/" in name else Span.SPAN_KIND_INTERNAL, attributes

    def _chat(self, reply: ev.ModelReplied) -> tuple[str, Any, Attributes]:
        """With no content, since a reply may be one that the gate went on to withhold."""
        backend, _, model = reply.model.partition(" ")
        attributes: Attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(backend, backend),
            "gen_ai.request.model": model,
            "gen_ai.usage.input_tokens": reply.usage.input_tokens,
            "gen_ai.usage.output_tokens": reply.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cache_read_tokens or None,
        }
        return f"chat {model}", Span.SPAN_KIND_CLIENT, attributes

    def _tool(self, call: ev.Call, finished: ev.ToolFinished) -> tuple[str, Any, Attributes]:
        name = "unknown" if call.problem else call.tool  # which would be the model's own text
        attributes: Attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call.id,
            "acc.gate.rules": ",".join(finished.ruling.rule_ids) or None if finished.ruling else None,
            "error.type": None if finished.outcome in ("ok", "planned") else finished.outcome,
        }
        if self._tracing.content:
            attributes["gen_ai.tool.call.arguments"] = self._content(call.args)
            attributes["gen_ai.tool.call.result"] = self._content(finished.text)
        return f"execute_tool {name}", Span.SPAN_KIND_INTERNAL, attributes

    def _message(self, role: str, value: Json) -> str | None:
        message = {"role": role, "parts": [{"type": "text", "content": self._content(value)}]}
        return None if value is None else as_text([message | ({"finish_reason": "stop"} if role != "user" else {})])

    def _content(self, value: Json) -> str:
        text = as_text(value)[:MAX_CONTENT_CHARS]
        self.content_chars += len(text)
        return text

    def _add(self, id: bytes, parent: bytes, start: float, end: float, name: str, kind: Any, said: Attributes) -> None:
        """Inside its task, whatever the rounding of a ruling's time or the clock of another node."""
        start = max(min(start, self._ended), self._began)
        span = self._spans.add(
            trace_id=self._trace,
            span_id=id,
            parent_span_id=parent,
            name=name,
            kind=kind,
            start_time_unix_nano=int(start * 1e9),
            end_time_unix_nano=int(max(min(end, self._ended), start) * 1e9),
            attributes=_pairs(said),
        )
        if said.get("error.type"):
            span.status.code = Status.STATUS_CODE_ERROR


def _decision(asked: ev.Event, answered: ev.DecisionAnswered) -> tuple[str, Any, Attributes]:
    assert isinstance(asked, ev.DecisionRequested)
    rules = ",".join(asked.ruling.rule_ids) if asked.ruling else None
    attributes: Attributes = {"acc.decision.answer": answered.answer, "acc.gate.rules": rules}
    return f"{asked.type} {asked.tool}", Span.SPAN_KIND_INTERNAL, attributes


def _pairs(attributes: Attributes) -> list[KeyValue]:
    return [_pair(key, value) for key, value in attributes.items() if value is not None]


@lru_cache(512)
def _pair(key: str, value: str | int) -> KeyValue:
    if isinstance(value, str):
        return KeyValue(key=key, value=AnyValue(string_value=value))
    return KeyValue(key=key, value=AnyValue(int_value=min(value, 2**63 - 1)))
