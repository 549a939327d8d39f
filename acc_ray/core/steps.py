"""The step logic: a pure function from a task's state to what happens next."""

from acc_ray.core import events as ev
from acc_ray.core.events import Value
from acc_ray.core.markup import strip_invented
from acc_ray.core.reviews import REVIEW, iterations_of
from acc_ray.core.roles import PinnedRole, ask_tool
from acc_ray.core.task import CallState, TaskState
from acc_ray.core.values import as_text

MAX_WRITE_ATTEMPTS = 3  # of an idempotent call by one live agent, before a person is asked

BEYOND_ITS_MODEL = frozenset(
    [
        "model_error",
        "context_overflow",
        "loop",
        "invalid_output",
        "invalid_tool_call",
        "invented_call",
        "truncated",
        "review",
    ]
)

Write = tuple[ev.TaskEvent, ...]


class CallModel(Value, frozen=True):
    pass


class RunCalls(Value, frozen=True):
    calls: tuple[CallState, ...]


class RaiseDoubt(Value, frozen=True):
    call: CallState


class AwaitChildren(Value, frozen=True):
    calls: tuple[CallState, ...]


class Conduct(Value, frozen=True):
    """Run a plan's steps, or the next run of a schedule or an objective."""


class Heal(Value, frozen=True):
    pass


class Deliver(Value, frozen=True):
    text: str
    warning: str = ""


Step = CallModel | RunCalls | RaiseDoubt | AwaitChildren | Conduct | Heal | Deliver | Write


def next_step(task: TaskState, role: PinnedRole, now: float) -> Step:
    if task.request.plan or task.request.standing:
        return Conduct()
    if task.healing:
        return Heal()
    if lapsed := _lapsed(task, now):
        return lapsed
    turn = task.turns[-1] if task.turns else None
    open_calls = [state for state in turn.calls if state.open] if turn else []
    # Doubt comes before a cancel: someone has to learn whether the effect happened.
    for state in open_calls:
        is_in_doubt = state.status == "intended" or doubt_subject(state) in task.questions  # the latter after a restore
        if is_in_doubt and not state.to and (step := _doubt(task, role, state)):
            return step
    if task.cancelled_by:
        return _await_children(open_calls) or _wait(task) or cancelled(task, role)
    if open_calls:
        return _advance_calls(task, role, open_calls)
    if task.questions and (step := _wait(task) or _refusal(task, role)):
        return step
    if turn and not turn.rejected and (not turn.calls or turn.is_routed):
        return _revision(task, role) or _check_answer(task, role)
    return _out_of_repairs(task, role) or CallModel()


def end(
    task: TaskState, role: PinnedRole, state: ev.Ending, reason: str, detail: str, ruling: ev.Ruling | None = None
) -> Write:
    """An ending short of an answer. It keeps the text so far, unless a rule or a schema might have withheld it."""
    if state == "failed" and reason in BEYOND_ITS_MODEL and (escalated := escalation(task, role, reason)):
        return escalated
    # An answer that has yet to pass the gate is shown only as far as it was streamed.
    said = (turn.text for turn in reversed(task.turns) if turn.text and (turn.calls or turn.rejected))
    text = task.streamed or next(said, "")
    for call in task.calls():
        if call.status == "intended" and getattr(role.tool_named.get(call.call.tool), "effect", "") != "read":
            detail += f" A call of {call.call.tool} began and may have taken effect."
    partial = text if text and may_show_early(role) else None
    closed = (ev.DecisionAnswered(asked.id, "cancelled", "task-ended") for asked in task.pending)
    return (*closed, ev.TaskEnded(state, reason, detail, partial, partial is not None, ruling, task.usage))


def escalation(task: TaskState, role: PinnedRole, why: str) -> Write:
    """Once, and never after an effect, which the other role would have again."""
    effects = (getattr(role.tool_named.get(state.call.tool), "effect", "") for state in task.calls() if state.attempts)
    if not role.escalate_to or task.has_escalated or task.pending or any(effect != "read" for effect in effects):
        return ()
    number, args = len(task.turns) + 1, {"task": as_text(task.request.said)}
    return (
        ev.Escalated(ev.Call(f"{number}.0", f"c{number:05}000", ask_tool(role.escalate_to), args, routes=True), why),
    )


def cancelled(task: TaskState, role: PinnedRole) -> Write:
    return end(task, role, "cancelled", "cancelled", f"Cancelled by {task.cancelled_by}.")


def not_run(state: CallState, outcome: ev.Outcome, why: str, ruling: ev.Ruling | None = None) -> ev.ToolFinished:
    lead = "An interrupted attempt may have taken effect. Not run again" if state.attempts else "Not run"
    return ev.ToolFinished(state.call.id, outcome, f"{lead}: {why}", ruling=ruling)


def recoveries_before_isolation(task: TaskState) -> int:
    """A task that only waited for its model is a likely bystander, and running hundreds of those alone takes hours."""
    return 2 if any(call.status == "intended" and call.repeatable and not call.to for call in task.calls()) else 4


def may_show_early(role: PinnedRole) -> bool:
    return role.output is None and "output" not in role.ruled and role.pii.output == "allow"


def may_stream(task: TaskState, role: PinnedRole) -> bool:
    return task.accepted.stream and may_show_early(role) and not (role.reviewer or task.request.output)


def watches_markup(role: PinnedRole) -> bool:
    return bool(role.has_own_tools or role.invented_calls) and role.invented_calls != "allow"


def doubt_subject(state: CallState) -> str:
    return f"{state.call.id}#{state.attempts}"


def output_subject(task: TaskState) -> str:
    return f"output#{len(task.turns)}"


def missing_tools(task: TaskState, role: PinnedRole) -> list[str]:
    required = (*role.require, *task.request.require)
    return [name for name in required if not any(s.call.tool == name and s.status == "ok" for s in task.calls())]


def _lapsed(task: TaskState, now: float) -> Write:
    if not task.questions:
        return ()
    approvals = [asked for asked in task.pending if asked.type == "approval"]
    if task.cancelled_by:
        return tuple(ev.DecisionAnswered(asked.id, "cancelled", task.cancelled_by) for asked in approvals)
    expired = (asked for asked in approvals if asked.expires_at is not None and asked.expires_at <= now)
    return tuple(ev.DecisionAnswered(asked.id, "expired", "clock") for asked in expired)


def _wait(task: TaskState) -> Write:
    if not (pending := task.pending):
        return ()
    until = min((asked.expires_at for asked in pending if asked.expires_at is not None), default=None)
    return (ev.TaskParked(pending[0].type, " ".join(asked.summary for asked in pending), until),)


def _await_children(open_calls: list[CallState]) -> AwaitChildren | None:
    handed_on = tuple(state for state in open_calls if state.to)
    return AwaitChildren(handed_on) if handed_on else None


def _doubt(task: TaskState, role: PinnedRole, state: CallState) -> Step | None:
    """What an intent with no outcome calls for. None: nothing more than any other open call."""
    question = task.questions.get(doubt_subject(state))
    if question is None:
        keeps_timing_out = state.runner == task.owner and state.attempts >= MAX_WRITE_ATTEMPTS
        return None if state.repeatable and not keeps_timing_out else RaiseDoubt(state)
    match question.answered:
        case ev.DecisionAnswered(answer="done", reason=note):
            text = f"A person confirmed that this call took effect. Its own result was lost. {note}"
            return (ev.ToolFinished(state.call.id, "ok", text.strip()),)
        case ev.DecisionAnswered(answer="fail", by=by) if not task.cancelled_by:
            if any(asked.type == "in_doubt" for asked in task.pending):
                return _wait(task)
            return end(task, role, "failed", "in_doubt", f"{by} failed the task over its call of {state.call.tool}.")
    return None


def _advance_calls(task: TaskState, role: PinnedRole, open_calls: list[CallState]) -> Step:
    settled, runnable = [], []
    for state in open_calls:
        call = state.call
        questions = [task.questions[s] for s in (call.id, doubt_subject(state)) if s in task.questions]
        answers = [question.answered for question in questions if question.answered]
        repeats = _repeats(task, role, state)
        if len(answers) < len(questions) or state.to:
            continue
        if call.problem:
            settled.append(not_run(state, "invalid", call.problem))
        elif refusal := next((answer for answer in answers if answer.answer in ("rejected", "expired")), None):
            outcome: ev.Outcome = "rejected" if refusal.answer == "rejected" else "expired"
            settled.append(not_run(state, outcome, _why_not(refusal)))
        elif repeats:
            warned = not_run(state, "repeated", "you have repeated this call with the same result. Try something else.")
            if repeats[-1].status == "repeated":
                detail = f"The model kept calling {call.tool} with the same arguments."
                return (warned, *end(task, role, "failed", "loop", detail))
            settled.append(warned)
        else:
            runnable.append(state)
    if settled:
        return tuple(settled)
    return RunCalls(tuple(runnable)) if runnable else _await_children(open_calls) or _wait(task)


def _repeats(task: TaskState, role: PinnedRole, state: CallState) -> list[CallState]:
    """The earlier calls that make this one a repeat: same tool, same arguments, and no change in the result."""
    limit, call = role.setpoints.max_repeats, state.call
    if len(task.attempt) <= 1 or state.attempts or ((tool := role.tool_named.get(call.tool)) and tool.polling):
        return []
    earlier = (other for turn in task.attempt[:-1] for other in turn.calls)
    same = [other for other in earlier if other.call.tool == call.tool and other.call.args == call.args]
    results = [(other.text, other.artifact) for other in same if other.status != "repeated"][-limit:]
    return same if len(results) == limit and len(set(results)) == 1 else []


def _why_not(answer: ev.DecisionAnswered) -> str:
    if answer.answer == "expired":
        return "the approval request expired with no answer. Nobody refused it."
    return f"rejected by {answer.by}. {answer.reason}".strip()


def under_review(task: TaskState, role: PinnedRole, now: float) -> Write:
    """For the answer of a plan or a peer, which no turn leads to: the wait for a person, or their refusal."""
    return _lapsed(task, now) or _wait(task) or _refusal(task, role) if task.questions else ()


def _refusal(task: TaskState, role: PinnedRole) -> Write:
    """The ending of a task whose input or answer a person did not let through."""
    for subject in ("input", output_subject(task)):
        question = task.questions.get(subject)
        if question and question.answered and question.answered.answer in ("rejected", "expired"):
            detail = f"The {question.asked.tool} was withheld: {_why_not(question.answered)}"
            return end(task, role, "blocked", question.answered.answer, detail, question.asked.ruling)
    return ()


def _revision(task: TaskState, role: PinnedRole) -> Write:
    """What follows from a verdict short of GOOD."""
    if (review := task.turns[-1].review) is None or review.verdict == "GOOD":
        return ()
    tries = sum(turn.review is not None for turn in task.attempt)
    if tries and (review.verdict == "BAD" or tries >= iterations_of(task, role)):
        detail = f"It did not pass review. Verdict {tries} was {review.verdict}. {review.critique}"
        return end(task, role, "failed", REVIEW, detail.strip())
    advice = f"A review of your answer says {review.verdict}: {review.critique}\nGive the whole answer again, revised."
    return (ev.OutputRejected(REVIEW, advice),)


def _check_answer(task: TaskState, role: PinnedRole) -> Step:
    turn = task.turns[-1]
    if turn.truncated:
        return (ev.OutputRejected("truncated", "Your reply was cut off at the token limit. Answer more briefly."),)
    text, tags = turn.calls[0].text if turn.is_routed else turn.text, list[str]()
    if watches_markup(role):
        text, tags = strip_invented(text, as_text(task.request.said))
    markup = f"tool-call markup (<{'>, <'.join(tags)}>) for which no tool ran" if tags else ""
    if markup and role.invented_calls == "block":
        return end(task, role, "blocked", "invented_call", f"The answer held {markup}.")
    if markup and role.invented_calls != "warn":
        advice = "Call a tool properly or answer in plain words, and make up no result."
        return (ev.OutputRejected("invented_call", f"Your reply held {markup}. {advice}"),)
    if missing := missing_tools(task, role):
        return (ev.OutputRejected("required_tool", f"Call {', '.join(missing)} before you answer: it has not run."),)
    if not text.strip():
        return (ev.OutputRejected("invalid_output", "Your reply was empty. Give your answer."),)
    return Deliver(text, markup and f"Removed from the answer: {markup}.")


def _out_of_repairs(task: TaskState, role: PinnedRole) -> Write:
    allowed = role.setpoints.max_repairs
    if len(turns := task.attempt) <= allowed:
        return ()
    repairs = sum(turn.rejected is not None and turn.rejected.reason != REVIEW for turn in turns)
    if (last := turns[-1].rejected) and repairs > allowed:
        quote = "" if "output" in role.ruled else f" Last: {last.feedback}"  # it may repeat what a rule would withhold
        return end(task, role, "failed", last.reason, f"Gave up after {allowed} repairs.{quote}")
    if all(turn.calls and all(state.status == "invalid" for state in turn.calls) for turn in turns[-allowed - 1 :]):
        detail = f"Gave up after {allowed} repairs. Last: {turns[-1].calls[0].call.problem}"
        return end(task, role, "failed", "invalid_tool_call", detail)
    return ()
