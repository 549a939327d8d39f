"""Offline verification: the chain, the signatures, the artifacts, the seals and the state tables."""

import struct
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from acc_ray.core import events as ev
from acc_ray.core.control import Control, Signed
from acc_ray.core.decisions import asked_digest, is_authentic
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, JournalError
from acc_ray.core.keys import ARBITER, OPERATOR, is_signed
from acc_ray.core.peers import BRIDGE
from acc_ray.core.roles import bundle_in
from acc_ray.journal import chain
from acc_ray.journal.erasure import ERASABLE_ALONE
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import PAGE
from acc_ray.journal.rebuilding import Query, Rebuilt
from acc_ray.journal.schema import Head
from acc_ray.journal.seals import Seal

_ONLY_WRITERS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([ev.Forgotten, ev.CheckpointsPruned], (OPERATOR, ARBITER)),
    **dict.fromkeys(
        [ev.CollectiveCreated, ev.PackInstalled, ev.DriveChanged, ev.GenomesRemoved, ev.SnapshotMarked], (ARBITER,)
    ),
    **dict.fromkeys([ev.KeyRegistered, ev.KeyRotated, ev.RoleSigned, ev.Configured, *get_args(Signed)], (ARBITER,)),
    **dict.fromkeys([ev.StopChanged, ev.PauseChanged, ev.CheckpointRestored, ev.FeedbackGiven], (OPERATOR,)),
    **dict.fromkeys([ev.PeerInvited, ev.PeerJoined, ev.PeerRemoved, ev.Reported, ev.Restored], (OPERATOR,)),
    **dict.fromkeys([ev.PeerPinned, ev.LinkChanged, ev.EnvelopeRefused, ev.Forwarded], (BRIDGE,)),
}
_OF_TASKS = frozenset(get_args(ev.TaskEvent))
_NOTHING_MORE_TO_CHECK = {
    ev.ToolIntended,
    ev.ModelStreamed,
    ev.ModelReplied,
    ev.TaskEnded,
    ev.TaskClaimed,
    ev.TaskParked,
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
        audit.check_up_to(journal.db.query, journal.head().seq)
        with closing(Journal(journal.home)) as still, still.db.snapshot() as db:  # short, so as not to hold up the log
            head = Head(*db.query("SELECT * FROM head")[0])
            if (last := db.query("SELECT max(seq) FROM events")[0][0] or 0) > head.seq:
                raise _Bad(head.seq + 1, f"events up to {last} lie past the head")
            audit.check_up_to(db.query, head.seq)
            audit.finish(seals, db.query, head)
    except _Bad as bad:
        return Verification(False, min(audit.seq, bad.seq - 1), 0, bad.seq, bad.problem)
    except AccError as error:
        if isinstance(error, JournalError) and journal.home.database:  # an outage is no sign of tampering
            raise
        return Verification(False, audit.seq, 0, audit.seq + 1, str(error).rstrip("."))
    return Verification(True, audit.seq, max((seal.seq for seal in seals), default=0))


class _Audit:
    def __init__(self, journal: Journal) -> None:
        self.journal, self.control, self.rebuilt = journal, Control(), Rebuilt(journal)
        self.seq, self.hash = 0, Head().hash
        self.signed = 0  # the last event under a good signature
        self.writer, self.key = "", ""  # of the commit that is being read, as it began
        self.asked: dict[str, str] = {}  # digests of open decisions
        self.erased: dict[str | int, int] = {}  # tasks and events that a tombstone has yet to name
        self.saved: dict[int, str] = {}  # the artifacts of checkpoints, which a later event may prune

    def check_up_to(self, query: Query, last: int) -> None:
        sql = f"SELECT * FROM events WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT {PAGE}"
        while page := query(sql, [self.seq or -(2**62), last]):
            for row in page:
                self.check(*row)
            self.rebuilt.let_go()

    def check(
        self,
        seq: int,
        at: float,
        kind: str,
        task_id: str | None,
        writer: str,
        digest: bytes,
        link: bytes,
        signature: bytes | None,
        salt: bytes,
        body: bytes | None,
    ) -> None:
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
        if self.signed == self.seq:
            self.writer, self.key = writer, self.control.keys.get(writer, "")
        elif writer != self.writer:
            raise _Bad(self.signed + 1, "its commit has no signature")
        if event is not None:
            self._check_event(seq, at, kind, task_id, writer, event)
        elif task_id is None and kind not in ERASABLE_ALONE:
            raise _Bad(seq, "its body was erased, which no event of its kind may be")
        else:
            self.erased.setdefault(task_id or seq, seq)
        if signature is not None:
            key = self.key or self.control.keys.get(writer, "")  # the first commit brings its own
            if not isinstance(signature, bytes) or not is_signed(key, chain.commit_message(link), signature):
                raise _Bad(self.signed + 1, f"its commit, which ends at {seq}, was not signed by {writer!r}")
            self.signed = seq
        self.seq, self.hash = seq, link

    def _check_event(self, seq: int, at: float, kind: str, task_id: str | None, writer: str, event: ev.Event) -> None:
        sort = type(event)
        if ev.KINDS[sort] != kind or (sort in _OF_TASKS) == (task_id is None):
            raise _Bad(seq, "its header and body disagree")
        if sort in _ONLY_WRITERS and (
            writer not in _ONLY_WRITERS[sort] or (sort is ev.CollectiveCreated) != (seq == 1)
        ):
            raise _Bad(seq, f"{writer!r} may not write {kind} here")
        if task_id in self.erased:
            raise _Bad(self.erased[task_id], "its body was erased, and the rest of its task was not")
        if task_id and task_id not in self.rebuilt.tables.tasks and sort is not ev.TaskAccepted:
            self.rebuilt.recall(task_id, seq)
        self.rebuilt.tables.apply(seq, at, task_id, event)
        if sort not in _NOTHING_MORE_TO_CHECK:
            self._check_content(seq, task_id, event)

    def _check_content(self, seq: int, task_id: str | None, event: ev.Event) -> None:
        if isinstance(event, ev.RoleSigned) and event.version != self.control.version_of(event.name) + 1:
            raise _Bad(seq, "it does not follow the role's last version")
        if task_id is None and isinstance(event, ev.ControlEvent):
            self.control.apply(seq, event)
        match event:
            case ev.ToolFinished(artifact=None):
                pass
            case ev.TaskAccepted():
                for image in event.request.images:
                    self.journal.artifact(image)
            case ev.RoleSigned():
                for code in self.control.declared_role(event.name).code:
                    if code.artifact:
                        self.journal.artifact(code.artifact)
                for tool in self.control.declared_role(event.name).tools:
                    if tool.code and tool.code.is_skill:
                        self.journal.artifact(tool.code.digest)
                if bundle := bundle_in(event.import_roots):
                    self.journal.artifact(bundle)
            case _ if isinstance(event, Signed) and not self.control.is_arbiters(event):
                raise _Bad(seq, "the arbiter did not sign it")
            case ev.ToolFinished(artifact=str(artifact)) | ev.PolicySigned(artifact=str(artifact)):
                self.journal.artifact(artifact)
            case ev.GenomeStored() | ev.PackInstalled():
                self.journal.artifact(event.artifact)
            case ev.CheckpointSaved(file=file) | ev.CheckpointRestored(file=file) if file.artifact:
                self.saved[seq] = file.artifact
            case ev.Forgotten():
                named: list[str | int] = [*event.tasks, *event.events]
                for erased in named:
                    self.erased.pop(erased, None)
            case ev.DecisionRequested():
                self.asked[event.id] = asked_digest(task_id or "", event)
            case ev.DecisionAnswered():
                digest = self.asked.pop(event.id)
                needs_person = event.signature or event.answer in ("approved", "retry", "done", "fail")
                if needs_person and not (self.writer == OPERATOR and is_authentic(self.control, digest, event)):
                    raise _Bad(seq, "the operator did not sign this answer")

    def finish(self, seals: Sequence[Seal], query: Query, head: Head) -> None:
        if self.seq < max(head.seq, 1):
            raise _Bad(self.seq + 1, f"it is missing: the tail was cut, and the head names event {head.seq}")
        if self.signed < self.seq:
            raise _Bad(self.signed + 1, "its commit has no signature")
        if self.erased:
            raise _Bad(min(self.erased.values()), "its body was erased, and no tombstone names it")
        for seal in seals:
            if problem := seal.problem(self.journal, self.control):
                raise _Bad(min(seal.seq, self.seq + 1), problem)
        for seq in (
            (record.seq for record in self.journal.checkpoints() if record.seq in self.saved) if self.saved else ()
        ):
            try:
                self.journal.artifact(self.saved[seq])
            except AccError:
                raise _Bad(seq, "the file that it saved is missing or altered") from None
        if difference := self.rebuilt.difference(query, head, self.seq, self.hash):
            raise _Bad(*difference)
