"""Tasks, one task's waterfall, and the chat."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acc_ray.client.follow import gist
from acc_ray.client.oversight import pending
from acc_ray.client.plans import PlanRun
from acc_ray.console.blocks import (
    Badge,
    Bar,
    Block,
    Card,
    Field,
    Form,
    Graph,
    Link,
    Links,
    Note,
    Said,
    line,
    listing,
    span,
    task_link,
    tone_of,
    when,
)
from acc_ray.console.seat import Seat
from acc_ray.console.watching import PAGE, card_of, number_in
from acc_ray.core import events as ev
from acc_ray.core.display import Table, clock
from acc_ray.core.errors import NotFound
from acc_ray.core.results import result_of
from acc_ray.core.roles import MODES
from acc_ray.core.task import TaskState
from acc_ray.core.values import as_text, checked_name
from acc_ray.journal import news
from acc_ray.journal.reader import END
from acc_ray.journal.schema import TaskRow

STATES, MAX_STEPS, TURNS, ROLES_OWN = ("open", "failed", "blocked", "cancelled"), 200, 30, "the role's"


class Stretch(NamedTuple):
    what: str
    start: float
    end: float
    state: str


def tasks(seat: Seat, state: str = "", before: str = "") -> list[Block]:
    found = news.newest_tasks(seat.journal, state, number_in(before) if before else END, PAGE)
    inputs = {record.task_id: gist(record.body) for record in seat.journal.records_at([row.seq for row in found])}
    rows = (
        (
            task_link(r.id),
            Badge(_state(r)),
            line(inputs.get(r.id, ""), 70),
            r.principal,
            span(_seconds(r)),
            when(r.created_at),
        )
        for r in found
    )
    older = [Link("Older", "tasks", state=state, before=str(found[-1].seq))] if len(found) == PAGE else []
    return [
        Links([Link("all", "tasks"), *(Link(each, "tasks", state=each) for each in STATES)], state or "all"),
        *listing("Tasks", "task, state, what, asked by, took, began", rows, "There is none."),
        Links(older),
        Form("task", ["Open"], [Field("id", "A task's id")]),
    ]


def task(seat: Seat, id: str = "") -> list[Block]:
    state = seat.journal.task(checked_name("task's id", id))
    (row,), result, records = seat.journal.task_rows([id]), result_of(state), seat.journal.histories([id], END)[id]
    facts = {
        "state": Badge(_state(row)),
        "role": result.role,
        "part of": state.parent and task_link(state.parent),
        "asked by": state.request.principal,
        "input": state.request.input,
        "output": result.output,
        "detail": result.detail,
        "taint": ", ".join(state.taint),
        "usage": f"{result.usage.steps} steps, {result.usage.total_tokens:,} tokens, {span(_seconds(row))}",
    }
    found: list[Block] = [Table.of(f"Task {id}", facts)]
    found += [card_of(seat, each) for each in pending(seat.journal, id, limit=10)] if not state.ended else []
    if state.request.plan:
        found.append(Card("Plan", [Graph(PlanRun(seat.channel, id).nodes())]))
    stretches = [*_stretches(state, records), *map(_of_child, seat.journal.children(id)[-MAX_STEPS:])]
    found += _waterfall(row, sorted(stretches, key=lambda each: each.start)[-MAX_STEPS:])
    found += result.tables()[1:] if result.tool_calls or result.skipped_calls else []
    events = ((r.seq, r.kind, _ruling(r.body), gist(r.body)[:300]) for r in records if r.kind != "model.streamed")
    found += listing("Events", "event, kind, gate, what", [*events][-MAX_STEPS:])
    choices = ["Retry"] if state.state in ("failed", "blocked") else [] if state.ended else ["Cancel"]
    return found + [Form("steer", choices, fixed={"id": id})] * bool(choices)


def _waterfall(row: TaskRow, stretches: Sequence[Stretch]) -> list[Block]:
    began = min([row.created_at, *(each.start for each in stretches)])
    whole = max((row.ended_at or time.time()) - began, 1e-6)
    rows = (
        (
            s.what,
            Bar((s.start - began) / whole, min((s.end - began) / whole, 1), tone_of(s.state)),
            span(s.end - s.start),
            Badge(s.state),
        )
        for s in stretches
    )
    return listing("Waterfall", "step, time, took, outcome", rows)


def _stretches(task: TaskState, records: Sequence[ev.Record]) -> Iterator[Stretch]:
    """Several events share a commit and its time, so a call is placed by its ruling and its own measure."""
    tools, begun = {state.call.id: state.call.tool for state in task.calls()}, dict[str, tuple[str, float]]()
    for record in records:
        match event := record.body:
            case ev.ModelReplied(ruling=ruling, usage=ev.Usage(seconds=seconds)) | ev.ModelInterrupted(seconds, ruling):
                yield Stretch(
                    f"model call {getattr(event, 'model', '').partition(' ')[2]}",
                    ruling.at,
                    ruling.at + seconds,
                    "replied",
                )
            case ev.ToolIntended(to=""):
                begun[event.call] = f"tool {tools.get(event.call)}", record.at
            case ev.ToolFinished() if event.call in begun:
                what, start = begun.pop(event.call)
                yield Stretch(what, start, start + event.seconds, event.outcome)
            case ev.DecisionRequested():
                begun[event.id] = f"a person on {event.tool}", record.at
            case ev.DecisionAnswered() if event.id in begun:
                yield Stretch(*begun.pop(event.id), record.at, event.answer)
    for key, (what, start) in begun.items():
        state = "unknown" if task.ended else "waiting" if key.startswith("d-") else "running"
        yield Stretch(what, start, records[-1].at if task.ended else time.time(), state)


def _of_child(row: TaskRow) -> Stretch:
    link = task_link(row.id, f"{row.id.removeprefix(f'{row.parent}/')} ({row.role})")
    return Stretch(link, row.created_at, row.created_at + _seconds(row), row.state)


def _ruling(event: ev.Event) -> str:
    ruling = getattr(event, "ruling", None)
    return Badge(" ".join([ruling.verdict, *ruling.rule_ids])) if ruling else ""


def _state(row: TaskRow) -> str:
    return f"{row.state} ({row.reason})" if row.reason not in ("", "done", row.state) else row.state


def _seconds(row: TaskRow) -> float:
    return max((row.ended_at or time.time()) - row.created_at, 0)


def chat(seat: Seat, session: str = "", mode: str = ROLES_OWN) -> list[Block]:
    visit, modes = seat.visit, Field("mode", "Mode", mode, [ROLES_OWN, *MODES])
    message = Field("message", "Message", lines=3)
    if not session:
        if not (roles := [*visit.roles()]):
            return [Note("There is no role that you may call.")]
        earlier = {row.session: row for row in visit.rows(limit=200)[::-1] if row.session}
        rows = [
            (Link(id, "chat", session=id), row.role, clock(row.created_at)) for id, row in reversed(earlier.items())
        ]
        form = Form("say", ["Send"], [Field("role", "Role", roles[0], roles), modes, message])
        return [form, *listing("Your conversations", "session, role, last turn", rows[:20])]
    if not (turns := visit.rows(session, TURNS)[::-1]):
        raise NotFound(f"You have no session {session!r:.80}.")
    found: list[Block] = []
    for turn in seat.journal.tasks([row.id for row in turns]):
        handle, link = (
            visit.shown(result_of(turn)),
            task_link(turn.id, "waterfall") if seat.caller.is_operator else None,
        )
        text = (
            as_text(handle["output"])
            if handle["output"] is not None
            else turn.streamed * (not turn.ended) or handle["detail"]
        )
        state = "" if turn.state == "completed" else turn.state
        found += [
            Said("you", as_text(turn.request.input), True),
            Said(turn.request.role, text or "…", False, state, link),
        ]
        asked = pending(seat.journal, turn.id, limit=10) if state == "waiting" and seat.caller.is_operator else []
        found += [card_of(seat, each) for each in asked]
    form = Form("say", ["Send"], [message, modes], {"role": turns[-1].role, "session": session})
    return [*found, form, Links([Link("New conversation", "chat")])]
