"""The tasks that were given to a peer's role. They stay open in the journal until the peer has answered."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import astuple

from acc_ray.bridge import messages as said
from acc_ray.bridge.contact import Contact, now
from acc_ray.core import events as ev
from acc_ray.core import steps
from acc_ray.core.decisions import text_action
from acc_ray.core.errors import AccError, Refused
from acc_ray.core.peers import EXPIRY, OVERDUE, abandoned, peer_of, taint_of
from acc_ray.core.task import TaskState, apply
from acc_ray.governance.secrets import mask, mask_json
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.runtime.clearance import Warrant, rule_on, withhold
from acc_ray.telemetry.context import Places

WINDOW = 1024  # tasks that a peer has been asked for, and has yet to accept
ASK_AGAIN, FIRST_POLL, LONGEST_PAUSE = 3.0, 1.0, 6.0
GRACE = 5.0  # for word that a task was accepted just before its expiry
_STAGES = {
    "outbox": "It waits for {} to accept it.",
    "offline": "The link to {} is down. It stays in the outbox, and goes on by itself.",
    "peer": "{} works on it.",
    "peer_waiting": "It needs a person at {}.",
    "cancelling": "{} has yet to confirm the cancel.",
    "held": "STOP ALL holds it back from {}, or holds its answer.",
    OVERDUE: "{} gave no result in time, and has yet to confirm the cancel.",
}
log = logging.getLogger(__name__)


@dataclass
class Entry:
    task: TaskState
    since: float  # by the wall clock, which alone outlasts a reboot
    accepted_at: float | None = None
    needs_a_person: bool = False
    answer: said.Answer | None = None
    send_at: float = 0
    pause: float = 0
    is_stale: bool = False  # someone else has written to it
    is_poked: bool = False
    job: asyncio.Task[None] | None = None
    halted: asyncio.Event = field(default_factory=asyncio.Event)  # it has ended, or will not soon

    @property
    def peer(self) -> str:
        return peer_of(self.task.request.role)

    @property
    def ttl(self) -> float:
        return self.since + (self.task.request.expires_in or EXPIRY) - time.time()

    @property
    def is_out(self) -> bool:
        """Only the peer can now say how it ends. A cancel has to reach an earlier attempt too."""
        return self.task.is_sent or bool(self.task.cancelled_by and self.task.has_left)

    @property
    def is_overdue(self) -> bool:
        patience = None if self.needs_a_person else self.task.request.patience
        return bool(
            patience and self.accepted_at and now() - self.accepted_at > patience and not self.task.cancelled_by
        )


class Outbox:
    def __init__(
        self,
        journal: Journal,
        writer: Writer,
        warrant: Callable[[str], Warrant],
        contact: Callable[[str], Contact | None],
    ) -> None:
        self._journal, self._writer, self._warrant, self._contact = journal, writer, warrant, contact
        self.entries: dict[str, Entry] = {}
        self._unaccepted: dict[str, set[str]] = defaultdict(set)
        self._cursor, self._places = journal.head().seq, Places(journal, journal.control().uuid)
        self._load([row.id for row in journal.outbox()])

    def adopt(self, task: TaskState, since: float) -> Entry:
        if task.id not in self.entries:
            self.entries[task.id] = Entry(task, since, now() if task.accepted_by_peer else None)
            self._poke(self.entries[task.id])
        return self.entries[task.id]

    def catch_up(self, head: int) -> None:
        """With what others wrote: new tasks, cancels, retries and people's answers."""
        if head > self._cursor:
            touched, self._cursor = self._journal.outbox_news(self._cursor, head), head
            for entry in filter(None, map(self.entries.get, touched)):
                entry.is_stale = True
                self._poke(entry)
            self._load([task_id for task_id in touched if task_id not in self.entries])

    def review(self, peer: str | None = None, send_again: bool = False) -> None:
        """After a change to a link, or to what the gate would say."""
        for entry in self.entries.values():
            if peer in (None, entry.peer):
                if send_again:
                    entry.send_at = entry.pause = 0
                self._poke(entry)

    def tick(self) -> None:
        for entry in self.entries.values():
            if (
                (entry.ttl < 0 and (not entry.accepted_at or entry.task.cancelled_by))
                or entry.is_overdue
                or entry.task.pending
                or entry.is_stale
            ):
                self._poke(entry)
            self._send(entry)

    def take(self, peer: str, response: said.Response) -> None:
        entry = self.entries.get(response.id)
        if entry is None or (entry.peer, entry.task.retries) != (peer, response.attempt) or not entry.is_out:
            return
        if isinstance(response, said.NotYet):
            entry.accepted_at = None
            return
        self._unaccepted[peer].discard(response.id)
        if (contact := self._contact(peer)) and (isinstance(response, said.Answer) or not entry.task.cancelled_by):
            contact.withdraw(response.id)
        if isinstance(response, said.Answer):
            entry.answer = response
        else:
            if entry.accepted_at is None:
                entry.accepted_at, entry.pause, entry.send_at = (
                    now(),
                    FIRST_POLL,
                    min(entry.send_at, now() + FIRST_POLL),
                )
            if entry.needs_a_person or response.needs_a_person:  # a person's time is not the peer's
                entry.accepted_at = now()
            entry.needs_a_person = response.needs_a_person
        self._poke(entry)

    def close(self) -> None:
        for entry in self.entries.values():
            if entry.job:
                entry.job.cancel()

    def _load(self, ids: Sequence[str]) -> None:
        created = {row.id: row.created_at for row in self._journal.task_rows(ids) if row.ended_at is None}
        for task in self._journal.tasks([*created]):
            self.adopt(task, self._journal.last_retry(task.id) if task.retries else created[task.id])

    def _poke(self, entry: Entry) -> None:
        entry.is_poked = True
        entry.job = entry.job or asyncio.create_task(self._advance(entry))

    async def _advance(self, entry: Entry) -> None:
        try:
            while entry.is_poked and not entry.task.ended:
                entry.is_poked = False
                if entry.is_stale:
                    entry.task, entry.is_stale, entry.send_at = self._journal.task(entry.task.id), False, 0
                if not entry.task.ended:
                    await self._step(entry)
            self._send(entry)
        except AccError as error:  # the next tick tries again
            entry.is_stale = True
            log.log(logging.DEBUG if isinstance(error, Refused) else logging.WARNING, "%s: %s", entry.task.id, error)
        finally:
            entry.job = None
        if entry.task.ended:
            self._unaccepted[entry.peer].discard(entry.task.id)
            del self.entries[entry.task.id]
            if contact := self._contact(entry.peer):
                contact.withdraw(entry.task.id)
            self._load([entry.task.id] * entry.is_stale)  # it may have been retried already
        if entry.task.ended or (entry.task.parked and entry.task.parked.reason not in ("outbox", "peer")):
            entry.halted.set()

    async def _step(self, entry: Entry) -> None:
        task, contact, warrant = entry.task, self._contact(entry.peer), self._warrant(entry.task.request.role)
        if entry.answer:
            return await self._deliver(entry, warrant, entry.answer)
        if contact is None:
            return await self._commit(entry, abandoned(task, warrant.role))
        if entry.ttl + GRACE * task.is_sent < 0 and (not entry.accepted_at or (contact.is_down and task.cancelled_by)):
            detail = f"It expired with no answer from {entry.peer}." + " It may have run there." * task.has_left
            ending: ev.Ending = "cancelled" if task.cancelled_by else "failed"
            return await self._commit(entry, steps.end(task, warrant.role, ending, "expired", detail))
        if not entry.is_out:
            return await self._clear(entry, warrant, contact)
        if entry.is_overdue:
            await self._commit(entry, [ev.CancelRequested("timeout"), *self._staged(entry, OVERDUE)])
            entry.send_at = 0
            return None
        return await self._commit(entry, self._staged(entry, _stage_of(entry, contact, warrant)))

    async def _clear(self, entry: Entry, warrant: Warrant, contact: Contact) -> None:
        """Only while the link is up, so the gate has the last word, and until then a cancel needs nobody's leave."""
        task = entry.task
        if not isinstance(events := steps.next_step(task, warrant.role, time.time()), tuple):
            action = text_action(warrant.role, "input", "input", task.request.input)
            ruling = await rule_on(warrant, task, action)
            if ruling.verdict != "allow":
                events = withhold(warrant, task, action, ruling)
            elif contact.is_up:
                sent = ev.Forwarded("outbox", _STAGES["outbox"].format(entry.peer), ruling, taint_of(entry.peer))
                return await self._commit(entry, [sent], ruling.control)
            else:
                events = self._staged(entry, "offline") if contact.is_down else ()
        return await self._hold(entry, events)

    async def _hold(self, entry: Entry, events: steps.Write) -> None:
        if events and isinstance(parked := events[-1], ev.TaskParked):
            return await self._commit(
                entry, self._staged(entry, "held" if parked.held else parked.reason, parked.detail)
            )
        entry.is_poked |= bool(events)
        return await self._commit(entry, events)

    async def _deliver(self, entry: Entry, warrant: Warrant, answer: said.Answer) -> None:
        task, ruling = entry.task, None
        if answer.state == "completed":
            if held := steps.under_review(task, warrant.role, time.time()):
                return await self._hold(entry, held)
            action = text_action(warrant.role, "output", steps.output_subject(task), mask_json(answer.output))
            ruling = await rule_on(warrant, task, action)
            if ruling.verdict != "allow":
                is_moot = task.cancelled_by and not warrant.control.stop
                return await self._hold(
                    entry, steps.cancelled(task, warrant.role) if is_moot else withhold(warrant, task, action, ruling)
                )
        usage = ev.Usage(*(max(amount, 0) for amount in astuple(answer.usage)))
        is_late = task.cancelled_by and answer.state == "completed"
        detail = f"{entry.peer} had done it before the cancel came." if is_late else mask(answer.detail[:2000])
        output = mask_json(answer.output) if answer.state == "completed" else None
        ended = ev.TaskEnded(
            answer.state, answer.reason[:100].replace("\0", ""), detail, output, False, ruling, usage, "delegated"
        )
        guard = ruling.control if ruling and not task.cancelled_by else None
        return await self._commit(entry, [ev.Gathered(usage - task.usage), ended], guard)

    def _staged(self, entry: Entry, stage: str, detail: str = "") -> steps.Write:
        if (parked := entry.task.parked) and parked.reason == stage:
            return ()
        return (ev.Forwarded(stage, detail or _STAGES[stage].format(entry.peer)),)

    async def _commit(self, entry: Entry, events: Sequence[ev.TaskEvent], control: int | None = None) -> None:
        if events:
            await self._writer.write(Write(entry.task.id, events, control=control))
            for event in events:
                entry.task = apply(entry.task, event)

    def _send(self, entry: Entry) -> None:
        task, peer = entry.task, entry.peer
        if entry.send_at > now() or entry.answer or entry.is_stale or task.ended or not entry.is_out:
            return
        if (contact := self._contact(peer)) is None or not contact.is_up:
            return
        if task.cancelled_by or entry.accepted_at or entry.ttl < 0:
            contact.send((said.Cancel if task.cancelled_by else said.Poll)(task.id, task.retries))
        elif task.id in (asked := self._unaccepted[peer]) or len(asked) < WINDOW:
            if (control := self._warrant(task.request.role).control).stop:
                return
            asked.add(task.id)
            trace = self._places.traceparent(task.id, task.accepted, control.telemetry.tracing)
            contact.send(_ask(entry, control.name, trace))
        else:
            return
        entry.pause = min(entry.pause * 2 or ASK_AGAIN, LONGEST_PAUSE)
        entry.send_at = now() + entry.pause


def _stage_of(entry: Entry, contact: Contact, warrant: Warrant) -> str:
    if entry.task.parked and entry.task.parked.reason == OVERDUE:
        return OVERDUE
    if contact.is_down:
        return "offline"
    if entry.needs_a_person:
        return "peer_waiting"
    if entry.task.cancelled_by:
        return "cancelling"
    return "peer" if entry.accepted_at else "held" if warrant.control.stop else "outbox"


def _ask(entry: Entry, me: str, trace: str) -> said.Ask:
    task, ttl = entry.task, entry.ttl
    request, lineage = task.request, task.accepted.lineage
    path = tuple(role if "/" in role else f"{me}/{role}" for role in task.path)
    handling = (request.principal, request.mode, request.session, task.accepted.taint, path)
    limits = (lineage.hops if lineage else None, task.share, task.accepted.headless, trace, time.time() - entry.since)
    return said.Ask(task.id, task.retries, request.role.partition("/")[2], request.input, ttl, *handling, *limits)
