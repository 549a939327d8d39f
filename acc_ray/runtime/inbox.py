"""What peers ask for. A task's id follows from its asker's key and id, so each is accepted once, for ever."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from acc_ray.bridge import messages as said
from acc_ray.bridge.contact import Contact, now
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import AccError, BadInput, QueueFull
from acc_ray.core.peers import guest_prefix, taint_of
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import PinnedRole, checked_mode
from acc_ray.core.values import MAX_INPUT_BYTES, checked_input, checked_name, digest_of
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import TaskRow
from acc_ray.journal.writer import Writer
from acc_ray.runtime.dispatch import Dispatcher
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.watcher import needs_a_person
from acc_ray.telemetry.context import checked_traceparent

NO_GRANT = "A-peer"
MAX_SOURCES, MAX_PATH = 8, 64
log = logging.getLogger(__name__)


class Turned(Exception):
    """A task is turned down, for a reason and with a sentence."""


class Inbox:
    def __init__(
        self,
        journal: Journal,
        writer: Writer,
        dispatcher: Dispatcher,
        role: Callable[[str], PinnedRole],
        refuse: Callable[[str, str], None],
        admits: Callable[[Contact], bool],
    ) -> None:
        self._journal, self._writer, self._dispatcher = journal, writer, dispatcher
        self._role, self._refuse, self._admits = role, refuse, admits
        self._jobs: dict[str, asyncio.Task[None]] = {}  # each sees one task to its answer
        self._unconfirmed: dict[str, tuple[Contact, said.Question]] = {}
        self._allowance: dict[str, tuple[float, float]] = {}  # of each peer, and as of when

    def take(self, control: Control, contact: Contact, questions: Sequence[said.Question], age: float) -> None:
        card = contact.card
        grant = control.grant_of(card)
        ids = [guest_prefix(card.name) + digest_of([card.key, question.id])[:32] for question in questions]
        rows = {row.id: row for row in self._journal.task_rows(ids)} if grant else {}
        ended = {task.id: task for task in self._journal.tasks([row.id for row in rows.values() if row.ended_at])}
        for task_id, question in zip(ids, questions, strict=True):
            try:
                if grant is None:
                    why = "revoked" if control.revoked.get(card.name) == card else "uninvited"
                    advice = "The invite was used, has expired or is revoked: ask for a new invite."
                    raise Turned(why, f"{control.name} does not admit {card.name}. {advice}")
                if (row := rows.get(task_id)) is None:
                    self._new(control, grant, contact, task_id, question, age)
                elif not row.principal.startswith(f"{card.name}/"):  # it was forgotten
                    contact.send(
                        said.Answer(question.id, question.attempt, "failed", "forgotten", "It was erased there.")
                    )
                elif (task := ended.get(task_id)) is None:
                    self._open(control, contact, row, question)
                elif (
                    isinstance(question, said.Ask)
                    and task.state in ("failed", "blocked")
                    and task.asked_attempt < question.attempt
                ):
                    self._check(control, grant, question, age)
                    self._serve(contact, task_id, question, self._again(task_id, card.name, question))
                else:
                    contact.send(_answer(question, result_of(task)))
            except Turned as turned:
                reason, detail = turned.args
                self._refuse(card.name, reason)
                rule = NO_GRANT if reason in ("revoked", "uninvited", "ungranted") else reason
                contact.send(said.Answer(question.id, question.attempt, "blocked", rule, detail))
            except QueueFull:
                contact.send(said.NotYet(question.id, question.attempt))

    def tick(self) -> None:
        """A quick task needs no word but its answer."""
        for row in self._journal.task_rows([*self._unconfirmed]):
            if row.ended_at is None:
                contact, question = self._unconfirmed.pop(row.id)
                if self._admits(contact):
                    contact.send(said.Accepted(question.id, question.attempt))
                else:  # it was revoked while this was on its way to the journal
                    self._cancel(row, contact)

    def close(self) -> None:
        for job in self._jobs.values():
            job.cancel()

    def _new(
        self,
        control: Control,
        grant: ev.PeerInvited,
        contact: Contact,
        task_id: str,
        question: said.Question,
        age: float,
    ) -> None:
        if task_id in self._jobs:  # it is being accepted, and the peer will ask again
            return
        if isinstance(question, said.Cancel):  # no envelope older than this one is taken, so it cannot come later
            contact.send(said.Answer(question.id, question.attempt, "cancelled", "cancelled", "It had not begun."))
        elif isinstance(question, said.Poll):
            contact.send(said.NotYet(question.id, question.attempt))
        else:
            self._check(control, grant, question, age)
            try:
                role, submission = self._role(question.role), _submission(control.name, grant.name, task_id, question)
                if not role.replicas:
                    raise BadInput(f"Role {role.name!r} has no agents.")
            except BadInput as error:
                raise Turned("unfit", str(error)) from None
            self._serve(contact, task_id, question, self._dispatcher.submit(submission, role))

    def _check(self, control: Control, grant: ev.PeerInvited, ask: said.Ask, age: float) -> None:
        """Raises Turned, or QueueFull while the peer is over its rate."""
        if ask.role not in grant.roles:
            raise Turned("ungranted", f"{control.name} grants only these roles: {', '.join(grant.roles)}.")
        if ask.ttl <= age:
            raise Turned("expired", "It had expired when it arrived.")
        if f"{control.name}/{ask.role}" in ask.path or (ask.hops or 0) < 0 or len(ask.path) > MAX_PATH:
            raise Turned("A-cycle", "That role has already worked on it, or it was handed on too often.")
        rate, (left, since) = grant.rate_per_minute, self._allowance.get(grant.name, (grant.rate_per_minute, now()))
        left = min(left + (now() - since) * rate / 60, max(rate, 1))
        self._allowance[grant.name] = left - (left >= 1), now()
        if left < 1:
            raise QueueFull

    def _open(self, control: Control, contact: Contact, row: TaskRow, question: said.Question) -> None:
        if isinstance(question, said.Cancel):
            self._cancel(row, contact)
        contact.send(said.Accepted(question.id, question.attempt, needs_a_person(self._journal, row, control.version)))
        if row.id not in self._jobs:
            self._jobs[row.id] = asyncio.create_task(self._see_through(contact, row.id, question, None))

    def _cancel(self, row: TaskRow, contact: Contact) -> None:
        tree = [row, *self._journal.below(row.id, only_open=True)]
        for write in cancellations(self._journal, tree, f"peer {contact.card.name}"):
            self._writer.write(write).add_done_callback(asyncio.Future.exception)  # if refused, the peer asks again

    async def _again(self, task_id: str, peer: str, ask: said.Ask) -> None:
        await self._writer.write(Write(task_id, [ev.TaskRetried(f"peer {peer}", ask.share, attempt=ask.attempt)]))

    def _serve(self, contact: Contact, task_id: str, ask: said.Ask, begin: Coroutine[Any, Any, Result | None]) -> None:
        if task_id in self._jobs:
            return begin.close()
        self._unconfirmed[task_id] = contact, ask
        self._jobs[task_id] = asyncio.create_task(self._see_through(contact, task_id, ask, begin))
        return None

    async def _see_through(
        self, contact: Contact, task_id: str, question: said.Question, begin: Coroutine[Any, Any, Result | None] | None
    ) -> None:
        try:
            result = (begin and await begin) or await self._dispatcher.watcher.settled(task_id, patient=True)
            if self._admits(contact):
                contact.send(_answer(question, result))
        except QueueFull:  # it was not accepted, so it costs none of the peer's rate
            left, since = self._allowance[contact.card.name]
            self._allowance[contact.card.name] = left + 1, since
        except AccError as error:  # the peer asks again
            log.info("Task %s of a peer is put off: %s", task_id, error)
        finally:
            del self._jobs[task_id]
            self._unconfirmed.pop(task_id, None)


def _submission(me: str, peer: str, task_id: str, ask: said.Ask) -> Submission:
    """Under a principal that no other peer can name, so that none reads another's memory or sessions."""
    principal = f"{peer}/{ask.principal and checked_name('principal', ask.principal)}"
    session, mode = ask.session and checked_name("session's id", ask.session), ask.mode and checked_mode(ask.mode)
    request = ev.Request(ask.role, checked_input(ask.input), principal, mode, session=session)
    taint = (taint_of(peer), *(f"{source[:200]}, at {peer}" for source in ask.taint[:MAX_SOURCES]))
    path = tuple(role[:130].removeprefix(f"{me}/") for role in ask.path)
    lineage = ev.Lineage("", path, ask.hops, ask.share, taint, ask.attempt, time.time() - ask.waited)
    return Submission(task_id, request, True, ask.headless, lineage=lineage, trace=checked_traceparent(ask.trace))


def _answer(question: said.Question, result: Result) -> said.Answer:
    """Why a task failed may name this side's servers and files, so that stays here."""
    about, state = (question.id, question.attempt), result.state
    assert state in ("completed", "failed", "blocked", "cancelled")
    reason, detail, output = result.reason, f"The peer has the details under {result.task_id}.", None
    if len(msgspec.json.encode(result.output)) > MAX_INPUT_BYTES:
        state, reason, detail = "failed", "too_large", f"Its answer has over {MAX_INPUT_BYTES:,} bytes."
    elif state == "cancelled":
        detail = "It was cancelled there. To do it, submit it anew."
    elif state == "completed":
        detail, output = "", result.output
    return said.Answer(*about, state, reason, detail, output, result.usage)
