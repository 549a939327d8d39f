"""Views of the journal that grow while one reads them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Generic, TypeVar

from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table, clock
from acc_ray.core.errors import JournalError
from acc_ray.core.values import as_text
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.runtime.watcher import POLL

LOOK_EVERY = 0.003
RING_ALL_EVERY = 0.25  # for what happens with no event of the task's own, such as a child's question
Listen = Callable[[], AbstractContextManager[asyncio.Event]]
_T = TypeVar("_T")


class Bell:
    """Wakes those who follow tasks on one event loop. One look at the journal serves them all."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._listeners: dict[asyncio.Event, str] = {}
        self._polling: asyncio.Task[None] | None = None

    @contextmanager
    def listening(self, task_id: str) -> Iterator[asyncio.Event]:
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(self._journal.head().seq))
        self._listeners[rung := asyncio.Event()] = task_id
        try:
            yield rung
        finally:
            del self._listeners[rung]

    async def _poll(self, seen: int) -> None:
        all_due = 0.0
        while self._listeners:
            is_due, written = time.monotonic() > all_due, set[str | None]()
            with suppress(JournalError):  # each listener meets it for itself
                if (head := self._journal.head().seq) > seen:
                    written, seen = news.written_to(self._journal, seen, head), head
            all_due = time.monotonic() + RING_ALL_EVERY if is_due else all_due
            for rung, task_id in self._listeners.items():
                if is_due or task_id in written:
                    rung.set()
            await asyncio.sleep(LOOK_EVERY)


class Feed(Generic[_T]):
    """For `for` and for `async for`. The source yields None whenever it has nothing yet."""

    def __init__(self, source: Callable[[], Iterator[_T | None]], listen: Listen | None = None) -> None:
        self._source, self._listen = source, listen

    def __iter__(self) -> Iterator[_T]:
        for item in self._source():
            if item is None:
                time.sleep(POLL)
            else:
                yield item

    async def __aiter__(self) -> AsyncIterator[_T]:
        with self._listen() if self._listen else nullcontext() as rung:
            for item in self._source():
                if item is not None:
                    yield item
                elif rung:
                    await rung.wait()
                    rung.clear()
                else:
                    await asyncio.sleep(POLL)


class Transcript:
    """Turns events into text to append. A reply that starts over goes on a new line, unless it says the same."""

    def __init__(self) -> None:
        self._reply = self._shown = self._gap = ""

    def add(self, event: ev.Event) -> str:
        match event:
            case ev.ModelStreamed():
                return self._show(self._reply[: event.offset] + event.text)
            case ev.TaskEnded(state="completed"):
                return self._show(as_text(event.output))
            case ev.ModelReplied(calls=[_, *_]) | ev.OutputRejected() if self._shown:
                rest = self._show(event.text) if isinstance(event, ev.ModelReplied) else ""
                self._reply, self._shown, self._gap = "", "", "\n"
                return rest
        return ""

    def _show(self, reply: str) -> str:
        self._reply = reply
        if self._shown.startswith(reply):
            return ""
        more = self._gap + reply[len(self._shown) :] if reply.startswith(self._shown) else "\n" + reply
        self._shown, self._gap = reply, ""
        return more


class Records(list[ev.Record], Displayed):
    def tables(self) -> list[Table]:
        rows = [(record.seq, clock(record.at), record.kind, gist(record.body)) for record in self]
        return [Table("Events", ("seq", "time", "event", "what"), rows)]


def gist(event: ev.Event) -> str:
    match event:
        case ev.TaskAccepted(request=request):
            return (
                f"a plan of {len(request.plan['steps'])} steps"
                if request.plan
                else f"{request.role}: {as_text(request.input)}"
            )
        case ev.Gathered(usage=usage):
            return f"{usage.steps} steps and {usage.total_tokens} tokens of its children"
        case ev.Reviewed():
            return f"{event.verdict or 'no verdict'} by {event.reviewer or 'itself'}. {event.critique}".strip()
        case ev.Escalated(call=call):
            return f"{call.tool} {event.why}".strip()
        case ev.Forwarded():
            return event.detail
        case ev.EnvelopeRefused():
            return f"{event.count} {event.reason}" + (f", from {event.peer}" if event.peer else "")
        case ev.LinkChanged(name=""):
            return event.problem or "NATS is reached"
        case ev.LinkChanged():
            return f"{event.name} is up, by {event.way}" if event.way else f"{event.name} is down. {event.problem}"
        case (
            ev.PeerInvited(name=name)
            | ev.PeerRemoved(name=name)
            | ev.PeerJoined(ev.Card(name))
            | ev.PeerPinned(ev.Card(name))
        ):
            return name
        case ev.RunDue():
            return f"run {event.number} at {clock(event.at)}"
        case ev.PauseChanged():
            return f"{event.task} {'paused' if event.paused else 'resumed'} by {event.by}"
        case ev.ModelReplied():
            return " ".join(filter(None, [event.text, *(f"{call.tool}({as_text(call.args)})" for call in event.calls)]))
        case ev.ModelStreamed(text=text) | ev.OutputRejected(feedback=text) | ev.TaskClaimed(owner=text):
            return text
        case ev.ModelFailedOver():
            return f"{'refused, as in another zone: ' if event.refused else 'to '}{event.target}. {event.error}"
        case ev.CheckpointSaved(file=file):
            return file.path
        case ev.CheckpointRestored():
            return f"{event.file.path} from {event.checkpoint}, by {event.by}"
        case ev.CheckpointsPruned():
            return f"{len(event.checkpoints)}, by {event.by}"
        case ev.Recalled():
            return event.unavailable or f"{len(event.hits)} memories{', as an audit' * bool(event.audit_rate)}"
        case ev.ReflexAnswered(text=text) | ev.Remembered(text=text) | ev.NoteSigned(text=text):
            return text
        case ev.Advised(entries=entries) | ev.GenomesRemoved(entries=entries):
            return f"the entries {', '.join(map(str, entries)) or 'none'}"
        case ev.HealingBegan():
            return f"{len(event.entries)} repairs, after {event.reason}"
        case ev.GenomeStored():
            return f"{event.manifest['id']}@{event.manifest['version']} in {event.tier} {event.owner}".strip()
        case ev.GenomesUsed():
            return f"{len(event.hashes)} scored {event.score:g} in {event.by}"
        case ev.DriveChanged():
            return f"{event.count} {event.what} by {event.by}"
        case ev.Restored():
            return f"from a backup of {clock(event.taken_at)}, by {event.by}"
        case ev.PackInstalled():
            return f"{event.name}@{event.version}, by {event.by}"
        case ev.ReflexSigned():
            return f"{event.role}: {event.reason}"
        case ev.FeedbackGiven():
            return f"{as_text(event.output) if event.corrected else 'good' if event.good else 'bad'}, by {event.by}"
        case ev.Forgotten():
            return (
                f"{len(event.tasks)} tasks, {len(event.events) - len(event.tasks)} more, by {event.by}. {event.reason}"
            )
        case ev.ToolIntended():
            return f"call {event.call}" + (f", to {event.to}" if event.to else "")
        case ev.ToolUnsettled():
            return f"call {event.call}: {event.why}"
        case ev.ToolFinished():
            return f"call {event.call} {event.outcome}: {event.text}"
        case ev.DecisionRequested():
            return f"{event.id}: {event.summary}"
        case ev.DecisionAnswered():
            return f"{event.id} {event.answer} by {event.by}. {event.reason}".strip()
        case ev.TaskParked():
            return event.reason
        case ev.TaskEnded():
            return f"{event.state} ({event.reason}) {event.detail}".strip()
        case ev.RoleSigned():
            return f"{event.name}, version {event.version}"
        case ev.SetpointsSigned():
            return f"{event.role}: {as_text(event.values)}, by {event.by}. {event.reason}".strip()
        case ev.RuleSigned():
            return f"{event.role}: {as_text(event.rule) if event.rule else f'{event.id} is withdrawn'}, by {event.by}"
        case ev.GrantSigned():
            return f"{event.holder}: {' '.join(event.capabilities) or 'revoked'}, by {event.by}"
        case ev.HookSigned():
            return f"{event.name} {'set' if event.hook else 'removed'} by {event.by}"
        case ev.Reported():
            return (
                f"self-reported by {event.principal or 'an adapter'}: {event.topic} {event.what} {as_text(event.data)}"
            )
        case ev.AgentMoved():
            return f"{event.agent} at level {event.level}{', isolated' * event.isolated}, by {event.by}. {event.reason}"
        case ev.EvidenceSigned():
            return f"{event.agent}: {len(event.findings)} findings{', enforced' * event.enforced}"
        case ev.PolicySigned(artifact=what) | ev.KeyRotated(name=what):
            return f"{what or 'none'}, by {event.by}"
        case ev.StopChanged():
            return f"{'STOP ALL' if event.stopped else 'resumed'} by {event.by}. {event.reason}".strip()
        case ev.AgentStarted(incarnation=name) | ev.KeyRegistered(name=name) | ev.CollectiveCreated(name=name):
            return name
        case ev.CancelRequested(by=by) | ev.TaskRetried(by=by):
            return f"by {by}"
    return ""
