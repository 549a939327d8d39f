"""What a caller learns of a task."""

from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.events import Value
from acc_ray.core.task import TaskState
from acc_ray.core.values import Json, JsonObject


class ToolCall(Value, frozen=True):
    tool: str
    args: JsonObject
    status: str  # an outcome, or "interrupted" if it began and has none, or "pending" if it never began
    result: str


class Result(Value, Displayed, frozen=True):
    task_id: str
    state: ev.State
    reason: str
    detail: str
    output: Json
    partial: bool
    source: str
    tool_calls: list[ToolCall]  # those that really ran
    skipped_calls: list[ToolCall]
    usage: ev.Usage
    recalled: tuple[ev.Hit, ...] = ()
    memory_error: str = ""  # why it went on without recall
    feedback: ev.FeedbackGiven | None = None
    role: str = ""  # empty for a plan
    taint: tuple[str, ...] = ()
    reviews: tuple[ev.Reviewed, ...] = ()

    def tables(self) -> list[Table]:
        usage = self.usage
        cached = f" ({usage.cache_read_tokens} from the cache)" if usage.cache_read_tokens else ""
        facts = {
            "state": f"{self.state} ({self.reason})" if self.reason else self.state,
            "role": self.role,
            "detail": self.detail,
            "reviews": ", ".join(review.verdict or "none" for review in self.reviews),
            "partial output" if self.partial else "output": self.output,
            "usage": f"{usage.steps} steps, {usage.total_tokens} tokens{cached}, {usage.seconds:.2f} s",
        }
        calls = [(call.tool, call.args, call.status, call.result) for call in (*self.tool_calls, *self.skipped_calls)]
        return [Table.of(f"Task {self.task_id}", facts), Table("Calls", ("tool", "args", "status", "result"), calls)]


def result_of(task: TaskState) -> Result:
    ran: list[ToolCall] = []
    skipped: list[ToolCall] = []
    for state in task.calls():
        status = {"new": "pending", "intended": "interrupted"}.get(state.status, state.status)
        (ran if state.attempts else skipped).append(ToolCall(state.call.tool, state.call.args, status, state.text))
    why = task.ended or task.parked
    return Result(
        task.id,
        task.state,
        why.reason if why else "",
        why.detail if why else "",
        task.ended.output if task.ended else None,
        task.ended.partial if task.ended else False,
        task.ended.source if task.ended else "model",
        ran,
        skipped,
        task.usage,
        task.recalled.hits if task.recalled else (),
        task.recalled.unavailable if task.recalled else "",
        task.feedback,
        "" if task.request.plan else task.request.role,
        task.taint,
        task.reviews,
    )
