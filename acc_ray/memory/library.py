"""All that a collective remembers, kept in step with its journal. One thread uses it."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice

import msgspec
import numpy as np
from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.answers import is_among
from acc_ray.core.keys import ARBITER
from acc_ray.core.memories import Findings, Memory, Query, about
from acc_ray.core.roles import PinnedRole
from acc_ray.core.task import TaskState
from acc_ray.governance import secrets
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import PAGE
from acc_ray.memory import entries
from acc_ray.memory.catalog import Catalog, Scope, fingerprint
from acc_ray.memory.embedders import Vectors, open_embedder
from acc_ray.memory.habit import Habit
from acc_ray.memory.notes import notes_from
from acc_ray.memory.reflex import Example
from acc_ray.memory.stores.store import open_store
from acc_ray.memory.vectors import BATCH, VectorIndex

REVIEWED_KEPT = 1000  # for notes, in each scope
_FOLLOWED = ("task.ended", "feedback.given", "memory.remembered", "note.signed", "memory.forgotten")


class Library:
    def __init__(self, journal: Journal) -> None:
        self._journal, self.control = journal, journal.control()
        self.identity, index = self.control.index_name, self.control.index
        folder = journal.home.path / "index"
        for other in folder.glob("*.lance"):  # left by a rebuild
            if other.stem != self.identity:
                shutil.rmtree(other)
        self.vectors = VectorIndex(open_embedder(index.embedder), partial(open_store, index, folder, self.identity))
        self._catalog = Catalog(self.vectors)
        self._roles: dict[str, PinnedRole] = {}
        self.habits: dict[str, Habit] = {}
        self.unconsolidated: set[Scope] = set()
        self._reviewed: dict[Scope, dict[str, tuple[int, int]]] = defaultdict(dict)  # by task: id and key
        self._notes: dict[int, ev.NoteSigned] = {}
        self._chunks: dict[tuple[Scope, str], list[int]] = defaultdict(list)  # of each document
        self._cursor = 0
        self._uncovered = False  # a memory was forgotten that stood for an older one of the same input
        self._read_roles()
        self._form_habits()
        self.catch_up()
        if self.vectors.backlog or index.store != "lancedb" or folder.exists():
            self.vectors.reconcile()

    def is_outdated(self) -> bool:
        """Whether it must be built afresh, since the index, or what decides how a role's history is read, changed."""
        if self._journal.head().control == self.control.version:
            return self._uncovered
        before, self.control = (self.control.index, self._readings()), self._journal.control()
        self._read_roles()
        if (self.control.index, self._readings()) != before or self.control.index_name != self.identity:
            return True
        self.catch_up()
        return self._uncovered

    def catch_up(self) -> None:
        head = self._journal.head().seq
        records = self._journal.records(self._cursor, kinds=_FOLLOWED) if head > self._cursor else iter(())
        while page := [*islice(records, PAGE)]:
            rows = self._journal.task_rows([*{record.task_id for record in page if record.task_id}])
            seq_of = {row.id: row.seq for row in rows if self._remembers(row.role)}
            tasks = {task.id: task for task in self._journal.tasks([*seq_of])}
            for record in page:
                if record.task_id is None:
                    self._take_event(record)
                elif record.task_id in tasks:
                    self._take_task(seq_of[record.task_id], tasks[record.task_id], record.body)
                self._cursor = record.seq
        self._cursor = max(self._cursor, head)

    def consult(self, queries: Sequence[Query]) -> list[Findings]:
        texts = [self._to_embed(query.role, query.text) for query in queries]
        while 0 < self.vectors.backlog <= 2 * BATCH:  # such as the last start's episodes. More would hold tasks up.
            self.vectors.embed_some()
        vectors = self.vectors.embed_queries(texts)
        return [*map(self._answer, queries, texts, vectors)]

    def examples_of(self, habit: Habit) -> tuple[list[Example], Vectors]:
        usable = habit.usable()
        known = self.vectors.of([example.key for example in usable])
        usable = [example for example in usable if example.key in known]
        return usable, np.array([known[example.key] for example in usable], dtype=np.float32)

    def new_notes(self, scope: Scope) -> list[ev.NoteSigned]:
        self.unconsolidated.discard(scope)
        reviewed = dict([*self._reviewed[scope].items()][-REVIEWED_KEPT:])
        known = self.vectors.of([key for _, key in reviewed.values()])
        tasks = self._journal.tasks([task_id for task_id, (_, key) in reviewed.items() if key in known])
        standing = {note.text for note in self._notes.values() if (note.role, note.principal) == scope[:2]}
        notes = notes_from([(task, known[reviewed[task.id][1]]) for task in tasks])
        return [note for note in notes if note.text not in standing]

    def _answer(self, query: Query, text: str, vector: Vectors) -> Findings:
        habit = self.habits.get(query.role) if query.try_reflex else None
        found = habit.consult(fingerprint(text), vector, self.vectors.of) if habit else Findings()
        if found.reflex and not found.audit_rate:
            return found
        return replace(found, hits=self._catalog.search(query, vector) if query.k else [])

    def _take_event(self, record: ev.Record) -> None:
        event = record.body
        if isinstance(event, ev.Forgotten):
            self._uncovered |= event.by != ARBITER and any(map(self._catalog.covers_another, event.events))
            return self._forget({*event.events}, {*event.tasks})
        if (memory := entries.of_event(self.control, record)) is None:
            return None
        if isinstance(event, ev.NoteSigned):
            self._drop_notes({*event.cites})
            self._notes[record.seq] = event
        elif isinstance(event, ev.Remembered) and event.place:
            chunks = self._chunks[Scope(event.role, event.principal), event.source]
            older, chunks[:] = ([*chunks], []) if event.is_first else ([], chunks)
            chunks.append(record.seq)
            for id in older:
                self._catalog.remove(id)
        self._put(memory)
        return None

    def _take_task(self, seq: int, task: TaskState, event: ev.Event) -> None:
        if (memory := entries.of_task(seq, task)) is None:
            return
        key, scope = self._put(memory), Scope(memory.role, memory.principal)
        if isinstance(event, ev.FeedbackGiven) or (task.outcome and not task.feedback):
            self._drop_notes({task.id})
            self._reviewed[scope].pop(task.id, None)
            self._reviewed[scope][task.id] = seq, key
            self.unconsolidated.add(scope)
        if (habit := self.habits.get(memory.role)) and task.may_use_reflex:
            self._teach(habit, seq, key, task, event)

    def _teach(self, habit: Habit, seq: int, key: int, task: TaskState, event: ev.Event) -> None:
        assert task.recalled
        recalled, by_person = task.recalled, isinstance(event, ev.FeedbackGiven)
        schema = self._roles[habit.role].output or {}
        closed = (each for each in entries.right_answer(task) if is_among(each, schema, schema))
        answer = "".join(msgspec.json.encode(each, order="sorted").decode() for each in closed)
        if by_person or (answer and not task.feedback and recalled.behaviour == habit.behaviour):
            weight = 1 / recalled.audit_rate if recalled.audit_rate else 1
            said = fingerprint(self._to_embed(habit.role, about(task.request.input)))
            habit.add(Example(seq, key, said, answer, weight, by_person))
        if recalled.guess and (by_person or recalled.audit_rate):
            habit.audited(seq, recalled.guess, answer == recalled.guess, not by_person and recalled.audit_rate < 1)

    def _forget(self, ids: set[int], tasks: set[str]) -> None:
        for id in ids:
            self._catalog.remove(id)
            self._notes.pop(id, None)
        for habit in self.habits.values():
            habit.forget(ids)
        for scope, reviewed in self._reviewed.items():
            for task_id in reviewed.keys() & tasks:
                del reviewed[task_id]
                self.unconsolidated.add(scope)
        self.vectors.forget_queries()

    def _drop_notes(self, tasks: set[str]) -> None:
        """A note lasts until a newer note or verdict speaks of one of its episodes."""
        for id in [id for id, note in self._notes.items() if not tasks.isdisjoint(note.cites)]:
            del self._notes[id]
            self._catalog.remove(id)

    def _put(self, memory: Memory) -> int:
        return self._catalog.put(memory, self._to_embed(memory.role, memory.about or memory.text))

    def _to_embed(self, role: str, text: str) -> str:
        return entries.fit_to_embed(self._roles.get(role), text)

    def _remembers(self, role: str) -> bool:
        return role in self._roles and self._roles[role].memory

    def _readings(self) -> list[object]:
        roles = (role for role in self._roles.values() if role.memory)
        return [(role.name, role.pii, role.reflex_target, role.reflex_target and role.behaviour) for role in roles]

    def _read_roles(self) -> None:
        self._roles = {name: self.control.role(name) for name in self.control.roles}
        secrets.learn(self.control.secret_names())

    def _form_habits(self) -> None:
        for role in self._roles.values():
            if role.reflex_target:
                habit = self.habits[role.name] = Habit(role.name, role.behaviour, role.reflex_target, is_urgent=True)
                if signed := self.control.reflexes.get(role.name):
                    habit.since, habit.stale = signed.since, dict(signed.stale)
                    habit.is_signed = signed.threshold is not None
