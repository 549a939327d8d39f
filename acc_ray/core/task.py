"""A task's state: one pure fold over its events serves the agent, recovery and every view."""

from collections.abc import Iterable, Iterator
from typing import Literal, assert_never

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.events import Value
from acc_ray.core.values import as_text


class CallState(Value, frozen=True):
    call: ev.Call
    status: Literal["new", "intended"] | ev.Outcome = "new"
    attempts: int = 0
    repeatable: bool = False
    runner: str | None = None  # the incarnation that made the last attempt
    text: str = ""
    artifact: str | None = None
    to: str = ""

    @property
    def open(self) -> bool:
        return self.status in ("new", "intended")


class Turn(Value, frozen=True):
    """One reply of the model, and what came of it."""

    text: str
    calls: tuple[CallState, ...]
    truncated: bool = False
    rejected: ev.OutputRejected | None = None
    by_reflex: bool = False
    review: ev.Reviewed | None = None

    @property
    def is_routed(self) -> bool:
        return len(self.calls) == 1 and self.calls[0].call.routes and self.calls[0].status == "ok"


class Question(Value, frozen=True):
    asked: ev.DecisionRequested
    answered: ev.DecisionAnswered | None = None


class TaskState(Value, frozen=True):
    id: str
    accepted: ev.TaskAccepted
    owner: str | None = None
    turns: tuple[Turn, ...] = ()
    questions: dict[str, Question] = {}  # the newest, by subject  # noqa: RUF012
    taint: tuple[str, ...] = ()
    usage: ev.Usage = ev.Usage()
    spent: ev.Usage = ev.Usage()  # of the budget, which a retry renews
    has_artifacts: bool = False
    streamed: str = ""
    max_chars: int | None = None
    just_shrunk: bool = False
    cancelled_by: str | None = None
    parked: ev.TaskParked | None = None
    ended: ev.TaskEnded | None = None
    recalled: ev.Recalled | None = None
    advised: ev.Advised | None = None
    healing: ev.HealingBegan | None = None
    feedback: ev.FeedbackGiven | None = None
    share: ev.Share | None = None
    retried_at: int = 0  # the number of its turns by then
    reviews: tuple[ev.Reviewed, ...] = ()
    run: ev.RunDue | None = None
    retries: int = 0
    has_escalated: bool = False
    is_sent: bool = False  # to a peer, since its last retry
    has_left: bool = False
    asked_attempt: int = 0  # of a task that a peer asked for: the last of that peer's attempts that it has taken up
    accepted_by_peer: bool = False

    @property
    def request(self) -> ev.Request:
        return self.accepted.request

    @property
    def state(self) -> ev.State:
        if self.ended:
            return self.ended.state
        return "waiting" if self.parked else "running" if self.owner else "accepted"

    @property
    def attempt(self) -> tuple[Turn, ...]:
        """The turns since the task was accepted or last retried."""
        return self.turns[self.retried_at :]

    @property
    def path(self) -> tuple[str, ...]:
        return self.accepted.lineage.path if self.accepted.lineage else ()

    @property
    def parent(self) -> str | None:
        return (self.accepted.lineage.parent or None) if self.accepted.lineage else None

    @property
    def outcome(self) -> ev.FeedbackGiven | None:
        """The verdict on its answer from outside: a person's, else its reviewer's. A peer's answer counts as good."""
        if (
            not (self.feedback or self.reviews)
            and self.state == "completed"
            and self.turns
            and self.turns[-1].is_routed
        ):
            return ev.FeedbackGiven(True, to) if "/" in (to := self.turns[-1].calls[0].to) else None
        if self.feedback or not (self.ended and self.reviews and (last := self.reviews[-1]).reviewer and last.verdict):
            return self.feedback
        critiques = (review.critique for review in self.reviews if review.verdict not in ("GOOD", None))
        return ev.FeedbackGiven(last.verdict == "GOOD", last.reviewer, comment=" ".join(dict.fromkeys(critiques)))

    @property
    def pending(self) -> list[ev.DecisionRequested]:
        return [question.asked for question in self.questions.values() if question.answered is None]

    @property
    def may_use_reflex(self) -> bool:
        """Only where the embedder sees all that the model would."""
        request = self.request
        has_more = request.session or request.images or request.require or request.frame or request.is_trial
        return not has_more and len(as_text(request.input)) <= 1000

    def hops(self, most: int) -> int:
        """How many more times its work may be handed on, under its own role's limit and its ancestors'."""
        lineage = self.accepted.lineage
        return most if lineage is None or lineage.hops is None else min(most, lineage.hops)

    def calls(self) -> Iterator[CallState]:
        return (call for turn in self.turns for call in turn.calls)


def begin(task_id: str, accepted: ev.TaskAccepted) -> TaskState:
    task, lineage = TaskState(task_id, accepted, accepted.owner, taint=accepted.taint), accepted.lineage
    return replace(task, share=lineage.share, asked_attempt=lineage.attempt) if lineage else task


def replay(task_id: str, events: Iterable[ev.Event]) -> TaskState:
    accepted, *rest = events
    assert isinstance(accepted, ev.TaskAccepted)
    task = begin(task_id, accepted)
    for event in rest:
        assert isinstance(event, ev.TaskEvent)
        task = apply(task, event)
    return task


def apply(task: TaskState, event: ev.TaskEvent) -> TaskState:
    match event:
        case ev.ModelReplied():
            turn = Turn(event.text, tuple(map(CallState, event.calls)), event.truncated)
            streamed = "" if event.calls else task.streamed
            return replace(_spend(task, event.usage), turns=(*task.turns, turn), streamed=streamed, just_shrunk=False)
        case ev.ToolIntended():
            return _intend(task, event)
        case ev.ToolFinished():
            # Calls of one turn run side by side, but each is charged in full.
            task = _spend(task, ev.Usage(seconds=event.seconds))
            task = replace(task, has_artifacts=True) if event.artifact else task
            call = _find(task, event.call)
            return _put(task, replace(call, status=event.outcome, text=event.text, artifact=event.artifact))
        case ev.ToolUnsettled():
            return _put(task, replace(_find(task, event.call), text=event.why))
        case ev.TaskEnded():
            return replace(task, ended=event, owner=None, parked=None)
        case ev.Recalled():
            return replace(task, recalled=event, taint=joined(task.taint, event.taint))
        case ev.Advised():
            return replace(task, advised=event)
        case ev.HealingBegan():
            return replace(task, healing=event, streamed="")
        case ev.Gathered():
            return replace(_spend(task, event.usage), taint=joined(task.taint, event.taint))
        case ev.Reviewed():
            turns = (*task.turns[:-1], replace(task.turns[-1], review=event if event.verdict else None))
            return replace(task, turns=turns, reviews=(*task.reviews, event))
        case ev.Escalated():
            return replace(
                task, turns=(*task.turns, Turn("", (CallState(event.call),))), has_escalated=True, streamed=""
            )
        case ev.Forwarded(stage=stage):
            task = (
                replace(task, is_sent=True, has_left=True, taint=joined(task.taint, [event.taint]))
                if event.ruling
                else task
            )
            is_accepted = task.accepted_by_peer or stage in ("peer", "peer_waiting")
            return replace(task, parked=ev.TaskParked(stage, event.detail), accepted_by_peer=is_accepted)
        case ev.RunDue():
            return replace(task, run=event, usage=event.usage, spent=event.spent)
        case ev.ReflexAnswered():
            return replace(task, turns=(*task.turns, Turn(event.text, (), by_reflex=True)))
        case ev.FeedbackGiven():
            return replace(task, feedback=event)
        case ev.ModelStreamed():
            return replace(task, streamed=task.streamed[: event.offset] + event.text)
        case ev.ModelInterrupted():
            return _spend(task, ev.Usage(seconds=event.seconds))
        case ev.TaskClaimed():
            return replace(task, owner=event.owner, parked=None)
        case ev.TaskParked():
            return replace(task, owner=None, parked=event)
        case ev.ContextShrunk():
            return replace(task, max_chars=event.max_chars, just_shrunk=True)
        case ev.OutputRejected():
            return replace(task, turns=(*task.turns[:-1], replace(task.turns[-1], rejected=event)), streamed="")
        case ev.DecisionRequested():
            return replace(task, questions=task.questions | {event.subject: Question(event)})
        case ev.DecisionAnswered():
            answered = {s: Question(q.asked, event) for s, q in task.questions.items() if q.asked.id == event.id}
            return replace(task, questions=task.questions | answered)
        case ev.CancelRequested():
            return replace(task, cancelled_by=event.by)
        case ev.TaskRetried(tops_up=True, share=ev.Share() as more):
            task = replace(task, retries=task.retries + 1, is_sent=False, accepted_by_peer=False)
            return replace(task, ended=None, share=more + cost(task.spent))
        case ev.TaskRetried():
            task = replace(task, spent=ev.Usage(), share=event.share or task.share, retried_at=len(task.turns))
            task = replace(
                task, asked_attempt=event.attempt or task.asked_attempt, advised=task.healing and task.advised
            )
            task = replace(task, retries=task.retries + 1, has_escalated=False, is_sent=False, accepted_by_peer=False)
            return replace(task, ended=None, questions={}, just_shrunk=False, cancelled_by=None, feedback=None)
        case ev.ModelFailedOver() | ev.CheckpointSaved():
            return task
        case ev.TaskAccepted():
            raise AssertionError("a task is accepted once")
        case _:
            assert_never(event)


def cost(usage: ev.Usage) -> ev.Share:
    return ev.Share(usage.steps, usage.total_tokens, round(usage.seconds * 1000))


def joined(*taints: Iterable[str]) -> tuple[str, ...]:
    return (*dict.fromkeys(source for taint in taints for source in taint),)


def _spend(task: TaskState, usage: ev.Usage) -> TaskState:
    return replace(task, usage=task.usage + usage, spent=task.spent + usage)


def _intend(task: TaskState, event: ev.ToolIntended) -> TaskState:
    if event.taint and event.taint not in task.taint:
        task = replace(task, taint=(*task.taint, event.taint))
    call = _find(task, event.call)
    return _put(task, CallState(call.call, "intended", call.attempts + 1, event.repeatable, task.owner, to=event.to))


def _find(task: TaskState, call_id: str) -> CallState:
    return next(state for state in task.turns[-1].calls if state.call.id == call_id)


def _put(task: TaskState, new: CallState) -> TaskState:
    turn = task.turns[-1]
    calls = tuple(new if old.call.id == new.call.id else old for old in turn.calls)
    return replace(task, turns=(*task.turns[:-1], replace(turn, calls=calls)))
