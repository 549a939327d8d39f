"""The bridge actor: the one way out to other collectives, and the one way in."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from acc_ray.bridge import messages as said
from acc_ray.bridge.contact import SILENCE, Contact, Way, now
from acc_ray.bridge.envelope import Header, Identity, Unacceptable
from acc_ray.bridge.freshness import Body
from acc_ray.bridge.invites import is_ticket
from acc_ray.bridge.server import Server
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import AccError
from acc_ray.core.peers import BRIDGE
from acc_ray.core.results import result_of
from acc_ray.core.roles import PinnedRole
from acc_ray.governance import secrets
from acc_ray.governance.gate import Gate, users_policy
from acc_ray.governance.wasm import Policy
from acc_ray.journal.commit import Write
from acc_ray.journal.writer import Writer
from acc_ray.runtime.chores import repeat
from acc_ray.runtime.dispatch import Dispatcher
from acc_ray.runtime.inbox import Inbox
from acc_ray.runtime.intake import Intake, Notice, Submission
from acc_ray.runtime.mailbox import Mailbox, Mailboxes
from acc_ray.runtime.outbox import Outbox
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.recall import Call

if TYPE_CHECKING:
    from acc_ray.runtime.sharing import Sharing

TICK, SHARE_EVERY = 0.05, 0.25
REFUSALS_EVERY = 10.0  # those of one kind are counted meanwhile, or anyone could fill the journal
_decode_body, _decode_message = msgspec.json.Decoder(Body).decode, msgspec.json.Decoder(said.Message).decode
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Warrant:
    control: Control
    role: PinnedRole
    gate: Gate


class Bridge:
    def __init__(
        self, site: Site, call: Call, call_peer: Callable[[str, bytes], Awaitable[None]], on_fenced: Callable[[], None]
    ) -> None:
        self._presence = Presence(site, BRIDGE, on_fenced)
        journal = self._journal = self._presence.journal
        key = journal.vault.key(BRIDGE)
        journal.write(key, Write(None, [ev.AgentStarted(BRIDGE, self._presence.incarnation)]))
        self._control, self._policy = journal.control(), Policy.load(site.home.path / "cache")
        self._me, self._epoch, self._key = Identity(self._control.name, key), self._control.version, key
        self._writer, self._mailboxes = Writer(journal, key, alone=lambda: len(self._outbox.entries) < 2), Mailboxes()
        self._intake = Intake(journal, lambda: self._writer)
        self._dispatcher = Dispatcher(journal, self._intake, call, in_actor=True)
        self._warrants: dict[str, _Warrant] = {}
        self._contacts: dict[ev.Card, Contact] = {}
        self._links: dict[str, tuple[bool, bool, int]] = {}
        self._refused, self._refusals_due = Counter[tuple[str, str]](), dict[tuple[str, str], float]()
        self._ways: dict[str, Way] = {"ray": lambda name, envelope, _: call_peer(name, envelope)}
        self._jobs: set[asyncio.Task[None]] = set()
        self._server: Server | None = None
        self._nats_judged_at = now() + SILENCE
        self._open_nats()
        secrets.learn(self._control.secret_names())
        self._inbox = Inbox(
            journal, self._writer, self._dispatcher, lambda name: self._warrant(name).role, self._refuse, self._admits
        )
        self._outbox = Outbox(journal, self._writer, self._warrant, self._host)
        self._sharing: Sharing | None = None
        self._spawn(self._tick())
        self._spawn(repeat("bridge", self._share, SHARE_EVERY))

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        """As an agent's, since the bridge is the agent of every peer's roles."""
        return await self._mailboxes.exchange(
            client, submissions, self._presence.incarnation, lambda *given: self._spawn(self._serve(*given)), lambda: 0
        )

    def receive(self, envelope: bytes, way: str = "ray") -> None:
        sender, body = "", None
        try:
            self._refresh(self._journal.head().control)
            header, content = self._me.open(envelope)
            contact = self._contact_for(header)
            sender, body = header.sender.name, _decode_body(content)
            if (age := contact.hear(body, way)) is None:
                raise Unacceptable("expired")
            self._note_links()
        except (Unacceptable, ValueError, RecursionError) as error:
            if body is None or body.messages:  # a greeting after a restart is not fresh either, and is no news
                self._refuse(sender, str(error) if isinstance(error, Unacceptable) else "malformed")
            return
        messages = []
        for raw in body.messages:
            try:
                messages.append(_decode_message(raw))
            except (ValueError, RecursionError):
                self._refuse(sender, "malformed")
        if questions := [message for message in messages if isinstance(message, said.Question)]:
            self._inbox.take(self._control, contact, questions, age)
        for response in (message for message in messages if isinstance(message, said.Response)):
            if self._host(sender) is contact:
                self._outbox.take(sender, response)
        if (gifts := [message for message in messages if isinstance(message, said.Gift)]) and self._peer(
            sender
        ) is contact:
            self._shared().hear(sender, gifts)

    async def stop(self, drain: float) -> None:
        self._inbox.close()
        self._outbox.close()
        self._dispatcher.close()
        for contact in self._contacts.values():
            contact.close()
        if self._nats:
            await self._nats.close()
        for job in (jobs := [*self._jobs]):
            job.cancel()
        await asyncio.wait(jobs, timeout=2)
        self._journal_refusals(all_now=True)
        await self._writer.close()
        await self._presence.stop()

    async def _serve(self, mailbox: Mailbox, ticket: int, submission: Submission) -> None:
        notice = Notice(ticket, refused=True)
        try:
            task, control = await self._intake.accept(submission, self._warrant(submission.request.role).role, None)
            notice = Notice(ticket)
            self._refresh(control)
            if task and (entry := self._outbox.adopt(task, time.time())) and submission.wait:
                await entry.halted.wait()
                notice = Notice(ticket, result_of(entry.task) if entry.task.ended else None)
        except AccError as error:
            log.info("Task %s left the fast path: %s", submission.task_id, error)
        finally:
            mailbox.post(notice)

    async def _tick(self) -> None:
        while True:
            began = time.monotonic()
            try:
                head = self._journal.head()
                self._refresh(head.control)
                self._outbox.catch_up(head.seq)
                for contact in filter(None, map(self._host, self._control.hosts)):
                    contact.keep_in_touch()
                self._note_links()
                self._note_nats()
                self._inbox.tick()
                self._outbox.tick()
                self._journal_refusals()
                self._mailboxes.sweep()
            except Exception:
                log.exception("A pass of the bridge failed")
            await asyncio.sleep(min(max(TICK, 5 * (time.monotonic() - began)), 1))

    async def _share(self) -> None:
        if self._sharing or (self._control.has_genomes and self._control.grants):
            await self._shared().look(self._control)

    def _shared(self) -> "Sharing":
        from acc_ray.runtime.sharing import Sharing

        self._sharing = self._sharing or Sharing(self._journal, self._peer)
        return self._sharing

    def _peer(self, name: str) -> Contact | None:
        """One that this collective has joined, or has invited."""
        card = self._control.guests.get(name)
        return self._host(name) or (self._contact(card) if card and self._control.grant_of(card) else None)

    def _refresh(self, version: int) -> None:
        if version > self._control.version:
            self._control, self._warrants = self._journal.control(), {}
            secrets.learn(self._control.secret_names())
            self._outbox.review()

    def _warrant(self, name: str) -> _Warrant:
        if name not in self._warrants:
            role = self._control.remote_role(name) if "/" in name else self._control.role(name)
            gate = Gate(self._policy, role, self._control, users=users_policy(self._journal, self._control))
            self._warrants[name] = _Warrant(self._control, role, gate)
        return self._warrants[name]

    def _host(self, name: str) -> Contact | None:
        if (joined := self._control.hosts.get(name)) is None:
            return None
        (contact := self._contact(joined.card)).ticket = joined.ticket
        return contact

    def _admits(self, contact: Contact) -> bool:
        self._refresh(self._journal.head().control)
        return self._control.grant_of(contact.card) is not None

    def _contact(self, card: ev.Card) -> Contact:
        if card not in self._contacts:
            self._contacts[card] = Contact(self._me, card, self._epoch, self._ways)
        return self._contacts[card]

    def _contact_for(self, header: Header) -> Contact:
        """One that comes with an invite which is of no use is a contact too, so that it can be told."""
        control, card = self._control, header.sender
        invited, pinned = control.invites.get(card.name), control.guests.get(card.name)
        is_open = invited and control.redeemed.get(card.name) != invited.invite and time.time() < invited.expires_at
        if invited and is_open and is_ticket(invited.invite, card, header.ticket):
            self._journal.write(self._key, Write(None, [ev.PeerPinned(card, invited.invite)], control=control.version))
            self._refresh(self._journal.head().control)
        elif card not in (pinned, control.revoked.get(card.name), getattr(control.hosts.get(card.name), "card", None)):
            if not (header.ticket and (invited or card.name in control.revoked)):
                raise Unacceptable("stranger")
            for other in [other for other in self._contacts if other.name == card.name and other != card]:
                if other != pinned and self._contacts[other] is not self._host(card.name):
                    self._contacts.pop(other).close()
        return self._contact(card)

    def _note_links(self) -> None:
        control = self._control
        cards = {**control.guests, **{name: joined.card for name, joined in control.hosts.items()}}
        for name, card in cards.items():
            contact = self._contact(card)
            if (link := (contact.is_up, contact.is_down, contact.their_epoch)) != self._links.get(name):
                self._links[name] = link
                self._outbox.review(name, send_again=contact.is_up)
                changed = ev.LinkChanged(
                    name, contact.way if contact.is_up else "", "" if contact.is_up else contact.problem
                )
                if (contact.is_up or contact.is_down) and changed != control.links.get(name):
                    self._write(changed)

    def _note_nats(self) -> None:
        if now() > self._nats_judged_at:
            self._nats_judged_at = now() + SILENCE
            problem = next((part.problem for part in (self._server, self._nats) if part and part.problem), "")
            if problem != self._control.nats_problem:
                self._write(ev.LinkChanged("", "", problem))

    def _refuse(self, peer: str, reason: str) -> None:
        self._refused[peer, reason] += 1

    def _journal_refusals(self, all_now: bool = False) -> None:
        for kind in [kind for kind in self._refused if all_now or now() > self._refusals_due.get(kind, 0)]:
            self._refusals_due[kind] = now() + REFUSALS_EVERY
            self._write(ev.EnvelopeRefused(*kind, self._refused.pop(kind)))

    def _write(self, event: ev.Event) -> None:
        self._writer.write(Write(None, [event])).add_done_callback(asyncio.Future.exception)

    def _open_nats(self) -> None:
        self._nats = None
        if (settings := self._control.nats) is None:
            return
        from acc_ray.bridge.jetstream import JetStream

        if settings.run_server and settings.folder:
            self._server = Server(settings.folder, self._journal.home.log("nats"))
            self._spawn(self._server.keep_running())
        receive = partial(self.receive, way="nats")
        self._nats = JetStream(
            settings,
            self._control.name,
            receive,
            lambda: {*self._control.invites, *(name for name, card in self._control.revoked.items() if card)},
        )
        self._ways["nats"] = self._nats.send

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(self._jobs.discard)
