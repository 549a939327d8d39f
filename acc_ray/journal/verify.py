"""Offline verification: the chain, the signatures, the artifacts, the seals and the state tables."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.decisions import asked_digest, is_authentic
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, JournalError
from acc_ray.core.keys import ARBITER, OPERATOR, is_signed
from acc_ray.core.peers import BRIDGE
from acc_ray.core.roles import bundle_in
from acc_ray.journal import chain
from acc_ray.journal.engine import Row
from acc_ray.journal.erasure import ERASABLE_ALONE
from acc_ray.journal.journal import PAGE, Journal
from acc_ray.journal.schema import ControlRow, DecisionRow, Head, TaskRow
from acc_ray.journal.seals import Seal
from acc_ray.journal.tables import Tables

_ONLY_WRITER: dict[type, str] = {
    **dict.fromkeys([ev.KeyRegistered, ev.KeyRotated, ev.RoleSigned, ev.Configured, *get_args(Signed)], ARBITER),
    **dict.fromkeys([ev.StopChanged, ev.PauseChanged, ev.CheckpointRestored, ev.FeedbackGiven], OPERATOR),
    **dict.fromkeys([ev.PeerInvited, ev.PeerJoined, ev.PeerRemoved], OPERATOR),
    **dict.fromkeys([ev.PeerPinned, ev.LinkChanged, ev.EnvelopeRefused, ev.Forwarded], BRIDGE),
}


@dataclass(frozen=True)
class Verification(Displayed):
    ok: bool
    events: int  # found sound
    sealed: int = 0  # the newest event that a seal vouches for
    first_bad: int | None = None
    problem: str = ""
    decisions: int | None = None  # that follow from the policy of their day, if that was checked
    unchecked: int = 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if not self.ok:
            return f"The journal does not verify. Event {self.first_bad}: {self.problem}."
        sealed = f"sealed up to {self.sealed}" if self.sealed else "no seal, so a cut tail would not show"
        policy = f" {self.decisions} decisions follow from the policy of their day."
        policy += f" {self.unchecked} could not be replayed." * bool(self.unchecked)
        return f"The journal verifies: {self.events} events, {sealed}.{policy if self.decisions is not None else ''}"

    def tables(self) -> list[Table]:
        return [Table.of("Verification", {"result": str(self)})]


class _Bad(Exception):
    def __init__(self, seq: int, problem: str) -> None:
        self.seq, self.problem = seq, problem


def verify(journal: Journal, seal_files: Sequence[Path] = ()) -> Verification:
    """Safe beside running agents: it checks the journal as it stood at one moment."""
    while True:
        head = journal.head().seq
        found = _verify(journal, seal_files)
        # An erasure while it read would look like tampering.
        sql = "SELECT 1 FROM events WHERE seq > ? AND kind IN ('memory.forgotten', 'checkpoints.pruned')"
        if found.ok or journal.head().seq == head or not journal.db.query(sql, [head]):
            return found


def _verify(journal: Journal, seal_files: Sequence[Path]) -> Verification:
    seals = [Seal.read(path) for path in seal_files]
    audit = _Audit(journal)
    try:
        seals += filter(None, [Seal.newest(journal)])
        stored = _stored_tables(journal)
        for row in _rows(journal, stored.head.seq):
            audit.check(row)
        audit.finish(seals, stored)
    except _Bad as bad:
        return Verification(False, min(audit.seq, bad.seq - 1), 0, bad.seq, bad.problem)
    except AccError as error:
        if isinstance(error, JournalError) and journal.home.database:  # an outage is no sign of tampering
            raise
        return Verification(False, audit.seq, 0, audit.seq + 1, str(error).rstrip("."))
    return Verification(True, audit.seq, max((seal.seq for seal in seals), default=0))


def _stored_tables(journal: Journal) -> Tables:
    with journal.db.snapshot() as db:
        head = Head(*db.query("SELECT * FROM head")[0])
        if (last := db.query("SELECT max(seq) FROM events")[0][0] or 0) > head.seq:
            raise _Bad(head.seq + 1, f"events up to {last} lie past the head")
        return Tables(
            head,
            {row[0]: TaskRow(*row) for row in db.query("SELECT * FROM tasks")},
            {row[0]: DecisionRow(*row) for row in db.query("SELECT * FROM decisions")},
            {row[0]: ControlRow(*row) for row in db.query("SELECT * FROM control")},
        )


def _rows(journal: Journal, last: int) -> Iterator[Row]:
    after = -(2**62)
    while page := journal.db.query(
        f"SELECT * FROM events WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT {PAGE}", [after, last]
    ):
        yield from page
        after = page[-1][0]


@dataclass
class _Audit:
    journal: Journal
    seq: int = 0
    hash: bytes = Head().hash
    signed: int = 0  # the last event under a good signature
    writer: str = ""
    control: Control = field(default_factory=Control)
    tables: Tables = field(default_factory=lambda: Tables(Head()))
    asked: dict[str, str] = field(default_factory=dict)  # digests of open decisions
    erased: dict[str | int, int] = field(default_factory=dict)  # tasks and events that a tombstone has yet to name
    saved: dict[int, str] = field(default_factory=dict)  # the artifacts of checkpoints, which a later event may prune

    def check(self, row: Row) -> None:
        seq, at, kind, task_id, writer, digest, link, signature, salt, body = row
        if seq != self.seq + 1:
            raise _Bad(self.seq + 1, "it is missing")
        try:
            if chain.link(self.hash, seq, at, kind, task_id, writer, digest) != link:
                raise _Bad(seq, "its header does not match the hash chain")
            if body is not None and chain.body_digest(salt, body) != digest:
                raise _Bad(seq, "its body does not match its digest")
            event = None if body is None else ev.decode_event(body)
        except (TypeError, ValueError, struct.error):
            raise _Bad(seq, "it is malformed") from None
        if self.signed < self.seq and writer != self.writer:
            raise _Bad(self.signed + 1, "its commit has no signature")
        if event is not None:
            self._check_event(seq, at, kind, task_id, writer, event)
        elif task_id is None and kind not in ERASABLE_ALONE:
            raise _Bad(seq, "its body was erased, which no event of its kind may be")
        else:
            self.erased.setdefault(task_id or seq, seq)
        if signature is not None:
            key = self.control.keys.get(writer, "")
            if not isinstance(signature, bytes) or not is_signed(key, chain.commit_message(link), signature):
                raise _Bad(self.signed + 1, f"its commit, which ends at {seq}, was not signed by {writer!r}")
            self.signed = seq
        self.seq, self.hash, self.writer = seq, link, writer

    def _check_event(self, seq: int, at: float, kind: str, task_id: str | None, writer: str, event: ev.Event) -> None:
        if event.kind != kind or isinstance(event, ev.TaskEvent) == (task_id is None):
            raise _Bad(seq, "its header and body disagree")
        is_allowed = _ONLY_WRITER.get(type(event), writer) == writer
        if isinstance(event, ev.Forgotten | ev.CheckpointsPruned):
            is_allowed = writer in (OPERATOR, ARBITER)
        if not is_allowed or isinstance(event, ev.CollectiveCreated) != (seq == 1):
            raise _Bad(seq, f"{writer!r} may not write {kind} here")
        if task_id in self.erased:
            raise _Bad(self.erased[task_id], "its body was erased, and the rest of its task was not")
        self.tables.apply(seq, at, task_id, event)
        self._check_content(seq, task_id, event)

    def _check_content(self, seq: int, task_id: str | None, event: ev.Event) -> None:
        if isinstance(event, ev.ControlEvent):
            self.control.apply(seq, event)
        match event:
            case ev.RoleSigned():
                for code in self.control.role(event.name).code:
                    if code.artifact:
                        self.journal.artifact(code.artifact)
                if bundle := bundle_in(event.import_roots):
                    self.journal.artifact(bundle)
            case ev.ToolFinished(artifact=str(artifact)):
                self.journal.artifact(artifact)
            case ev.TaskAccepted():
                for image in event.request.images:
                    self.journal.artifact(image)
            case ev.CheckpointSaved(file=file) | ev.CheckpointRestored(file=file) if file.artifact:
                self.saved[seq] = file.artifact
            case ev.Forgotten():
                named: list[str | int] = [*event.tasks, *event.events]
                for erased in named:
                    self.erased.pop(erased, None)
            case ev.NoteSigned() | ev.ReflexSigned() if not self.control.is_arbiters(event):
                raise _Bad(seq, "the arbiter did not sign it")
            case ev.DecisionRequested():
                self.asked[event.id] = asked_digest(task_id or "", event)
            case ev.DecisionAnswered():
                digest = self.asked.pop(event.id)
                needs_person = event.signature or event.answer in ("approved", "retry", "done", "fail")
                if needs_person and not is_authentic(self.control, digest, event):
                    raise _Bad(seq, "the operator did not sign this answer")

    def finish(self, seals: Sequence[Seal], stored: Tables) -> None:
        if self.seq < max(stored.head.seq, 1):
            raise _Bad(self.seq + 1, f"it is missing: the tail was cut, and the head names event {stored.head.seq}")
        if self.signed < self.seq:
            raise _Bad(self.signed + 1, "its commit has no signature")
        if self.erased:
            raise _Bad(min(self.erased.values()), "its body was erased, and no tombstone names it")
        for seal in seals:
            if problem := seal.problem(self.journal, self.control.uuid, self.control.keys[ARBITER]):
                raise _Bad(min(seal.seq, self.seq + 1), problem)
        for seq in (
            (record.seq for record in self.journal.checkpoints() if record.seq in self.saved) if self.saved else ()
        ):
            try:
                self.journal.artifact(self.saved[seq])
            except AccError:
                raise _Bad(seq, "the file that it saved is missing or altered") from None
        for name in ("tasks", "decisions", "control"):
            rebuilt, found = getattr(self.tables, name), getattr(stored, name)
            if wrong := [id for id in rebuilt.keys() | found.keys() if rebuilt.get(id) != found.get(id)]:
                seq, id = min((rebuilt[id].seq if id in rebuilt else self.seq, id) for id in wrong)
                raise _Bad(seq, f"row {id!r} of the {name} table does not follow from the events")
        if (
            msgspec.structs.replace(self.tables.head, format=stored.head.format, seq=self.seq, hash=self.hash)
            != stored.head
        ):
            raise _Bad(self.seq, "the head row does not follow from the events")
