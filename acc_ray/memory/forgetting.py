"""What to erase, once a task, a principal or a source is to be forgotten: those, and all that was made of them."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from acc_ray.core import events as ev
from acc_ray.core.answers import is_closed
from acc_ray.core.display import Displayed, Table
from acc_ray.core.keys import Key
from acc_ray.core.memories import VIA_MEMORY
from acc_ray.core.standing import TRIED, is_standing
from acc_ray.core.task import TaskState
from acc_ray.core.values import as_text, words_of
from acc_ray.governance.proposals import PROMOTE, PROPOSER
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.memory.terms import STOP_WORDS

SHORT_TEXT = 12  # words. Two in a row give such a text away, and three a longer one.
SHORT_ANSWER = 12  # characters. A shorter one may stand in any text by chance.
RETIRED_AT_ONCE = 5000


@dataclass
class Forgetting(Displayed):
    tasks: list[str] = field(default_factory=list)  # that were asked for
    derived: list[str] = field(default_factory=list)  # that recalled or read those, and repeat them
    memories: list[int] = field(default_factory=list)  # texts, parts of documents, notes, genomes and reports
    only_saw: list[str] = field(default_factory=list)  # were shown those, repeat nothing, and are kept
    still_open: list[str] = field(default_factory=list)  # and so not erased

    def tables(self) -> list[Table]:
        facts = {"tasks": self.tasks, "tasks that repeat them": self.derived, "still open": self.still_open}
        return [
            Table.of(
                "Forgotten",
                {name: ", ".join(ids) for name, ids in facts.items()} | {"other memories": len(self.memories)},
            )
        ]


@dataclass(frozen=True)
class Wanted:
    tasks: frozenset[str]
    ids: frozenset[int]  # of memories
    principal: str | None  # with a source: only that principal's part of it
    source: str | None

    def covers(self, principal: str | None, is_of_source: bool) -> bool:
        if self.source is not None:
            return is_of_source and self.principal in (None, principal)
        return self.principal is not None and principal == self.principal

    def taints(self, taint: Iterable[str]) -> bool:
        labels, source = (label.removeprefix(VIA_MEMORY) for label in taint), self.source
        return source is not None and any(
            source in (each, each.partition(" (")[0]) or each.endswith(f"({source})") for each in labels
        )


class Quotes:
    """What would give some texts away."""

    def __init__(self) -> None:
        self._phrases, self._words = set[str](), set[str]()

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            words = _telling_words(text)
            self._phrases |= _phrases(words, (2, 3) if len(words) <= SHORT_TEXT else (3,))
            self._words.update(words)

    def stand_in(self, texts: Iterable[str], but_for: str = "") -> bool:
        own = _telling_words(but_for)
        for words in map(_telling_words, texts):
            is_bare_answer = 0 < len(words) <= 2 and self._words.issuperset(words) and not {*own}.issuperset(words)
            if is_bare_answer or self._phrases & (_phrases(words, (2, 3)) - _phrases(own, (2, 3))):
                return True
        return False


def _telling_words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+(?:[@.-]\w+)*", text.casefold()) if word not in STOP_WORDS]


def _phrases(words: list[str], lengths: Sequence[int]) -> set[str]:
    runs = {" ".join(words[start : start + n]) for n in lengths for start in range(len(words) - n + 1)}
    return runs | {word for word in words if len(word) >= 12 or (len(word) >= 4 and re.search(r"[\d@]", word))}


class Search:
    """One pass over the journal. `quotes` ends up holding the phrases of all that it found."""

    def __init__(self, journal: Journal, wanted: Wanted) -> None:
        self.found, self.quotes = Forgetting(), Quotes()
        self._journal, self._wanted = journal, wanted
        self._ids: set[int] = set()
        self._sessions: set[tuple[str, str, str | None]] = set()
        self._libraries: set[tuple[str, str | None]] = set()  # the scopes of the documents that were found
        self._ingested: dict[str, list[ev.Record]] = defaultdict(list)
        control = journal.control()
        self._trees: set[str] = set()  # the first tasks of those in which something was found
        self._parent_of = journal.parents()
        self._parents, self._named, self._answers = {*self._parent_of.values()}, set[str](), list[str]()
        self._erased, self._objectives = set[str](), set[str]()  # one that is met repeats its last run's answer
        self._named.update(row.id for root in wanted.tasks & self._parents for row in journal.below(root))
        self._label_only = {name for name in control.roles if is_closed(control.role(name).output)}
        for record in self._in_order():
            if isinstance(record, tuple):
                self._judge_task(*record)
            else:
                self._judge_memory(record)
        if self._trees:  # children end before their parents, and so were judged too early
            related = [task_id for task_id in self._parent_of if self._line_of(task_id)[-1] in self._trees]
            self.found.only_saw = [task_id for task_id in self.found.only_saw if task_id not in self._parent_of]
            for seq, task in sorted(self._tasks(related).values(), key=lambda each: each[0]):
                self._judge_task(seq, task)
        self._judge_proposals()
        self._judge_genomes()
        for record in journal.reports():
            if isinstance(event := record.body, ev.Reported) and (
                record.seq in wanted.ids or wanted.covers(event.principal, wanted.source == event.topic)
            ):
                self.found.memories.append(record.seq)

    def _judge_genomes(self) -> None:
        """A genome's trials ran its cases, which quote tasks."""
        wanted, doomed = self._wanted, set[int]()
        for record in self._journal.reports(0, ["genome.stored"]):
            genome = record.body
            assert isinstance(genome, ev.GenomeStored)
            is_named = record.seq in wanted.ids or wanted.covers(genome.principal, wanted.source == genome.source)
            doomed.update([record.seq] if is_named or self._erased.intersection(genome.cites) else [])
        self.found.memories += sorted(doomed)
        for task in self._journal.tasks(self._journal.batch_ids(TRIED)) if doomed else ():
            if doomed.intersection(task.request.genomes or ()) and task.id not in self._erased:
                (self.found.derived if task.ended else self.found.still_open).append(task.id)

    def _judge_proposals(self) -> None:
        """A proposed rule holds values from the calls that are its evidence."""
        for task in self._journal.tasks(
            [row.task for row in self._journal.proposals() if row.task not in self._erased]
        ):
            args = [question.asked.args for question in task.questions.values()]
            rules = [words_of(each["rule"].get("when", {})) for each in args if "evidence" in each and "rule" in each]
            if any(self._erased.intersection(each.get("evidence", ())) for each in args) or self.quotes.stand_in(rules):
                (self.found.derived if task.ended or task.request.input == PROMOTE else self.found.still_open).append(
                    task.id
                )

    def _line_of(self, task_id: str) -> list[str]:
        """The task and its ancestors. Standing work counts as none, since it passes nothing from run to run."""
        parent = self._parent_of.get(task_id)
        return [task_id, *(self._line_of(parent) if parent and not is_standing(parent) else ())]

    def _in_order(self) -> Iterator[ev.Record | tuple[int, TaskState]]:
        """Tasks as they end, so that each comes after whatever it may have recalled. Then those that have not ended."""
        records = self._journal.records(kinds=("task.ended", "memory.remembered", "note.signed"))
        while page := [*islice(records, 500)]:
            tasks = self._tasks([record.task_id for record in page if record.task_id])
            yield from filter(None, (tasks.get(record.task_id) if record.task_id else record for record in page))
        yield from self._tasks(self._journal.open_ids()).values()

    def _tasks(self, ids: list[str]) -> dict[str, tuple[int, TaskState]]:
        seq_of = {row.id: row.seq for row in self._journal.task_rows(ids)}
        return {task.id: (seq_of[task.id], task) for task in self._journal.tasks([*seq_of])}

    def _judge_task(self, seq: int, task: TaskState) -> None:
        request, found, wanted = task.request, self.found, self._wanted
        if (request.role, request.principal, task.accepted.continues) in self._sessions:
            self._sessions.add((request.role, request.principal, request.session))
        if seq in self._ids or task.id in found.still_open:
            return
        has_recalled = bool(task.recalled and self._ids.intersection(hit.id for hit in task.recalled.hits))
        is_tainted = wanted.taints(task.taint) or bool(has_recalled and task.recalled and task.recalled.taint)
        is_named = task.id in wanted.tasks or seq in wanted.ids or wanted.covers(request.principal, is_tainted)
        is_named, line = is_named or not self._named.isdisjoint([task.id, task.parent]), self._line_of(task.id)
        is_related = line[-1] in self._trees or (task.ended and task.id in self._objectives)
        if not (is_named or has_recalled or is_related or self._could_see(task)):
            return
        repeats = self.quotes.stand_in(self._produced(task), but_for=words_of(request.said))
        if not (is_named or repeats or (is_related and self._was_handed(task))):
            found.only_saw.append(task.id)
        elif task.ended is None or any(row.ended_at is None for row in self._journal.task_rows(line[1:])):
            found.still_open.append(task.id)
        else:
            self._erased.add(task.id)
            self._named.update([task.id] if is_named else [])
            self._trees.update(line[-1:] if task.parent or task.id in self._parents else ())
            self._objectives.update([task.parent] if task.parent and is_standing(task.parent) else [])
            self._answers += [as_text(task.ended.output)] if task.parent and task.ended.output is not None else []
            (found.tasks if is_named else found.derived).append(task.id)
            self._ids.add(seq)
            self._sessions.update([(request.role, request.principal, request.session)] if request.session else [])
            for record in self._ingested.pop(task.id, ()):
                self._take(record)
            if is_named:
                said = [task.feedback.comment, words_of(task.feedback.output or "")] if task.feedback else []
                self.quotes.add([words_of(request.said), *_of_calls(task), *said])
                # The rest of an answer comes from those, or is what the role says to anyone.
                self.quotes.add(
                    re.findall(r"(?<![\w@.-])(?=[\w@.-]*[\d@])[\w@.-]{4,}", " ".join(turn.text for turn in task.turns))
                )

    def _was_handed(self, task: TaskState) -> bool:
        """Within a tree, text also travels in inputs and in a plan's output."""
        given = [task.request.input, task.request.plan, task.ended and task.ended.output]
        texts = [as_text(value) for value in given if value is not None] + [state.text for state in task.calls()]
        passed_on = (answer for answer in self._answers if len(answer) >= SHORT_ANSWER)
        is_copied = any(answer in text or as_text([answer])[2:-2] in text for answer in passed_on for text in texts)
        return is_copied or ((task.parent is None or task.parent in self._erased) and self.quotes.stand_in(texts))

    def _could_see(self, task: TaskState) -> bool:
        role, principal = task.request.role, task.request.principal
        session = self._journal.in_place_of(task).request.session
        in_reach = not self._libraries.isdisjoint([(role, principal), (role, None)])
        has_searched = in_reach and any(state.call.tool == "doc_retrieve" for state in task.calls())
        return has_searched or (role, principal, session) in self._sessions

    def _produced(self, task: TaskState) -> list[str]:
        """An answer from a closed set is the role's own word, and repeats nobody."""
        said = [] if task.request.role in self._label_only else [task.streamed, *(turn.text for turn in task.turns)]
        return said + _of_calls(task) + [review.critique for review in task.reviews]

    def _judge_memory(self, record: ev.Record) -> None:
        event = record.body
        assert isinstance(event, ev.MemoryEvent)
        wanted, is_of_source = self._wanted, self._wanted.taints(event.taint)
        if isinstance(event, ev.NoteSigned):
            is_derived = not {*self.found.tasks, *self.found.derived}.isdisjoint(event.cites)
        else:
            is_derived, is_of_source = event.by_task in wanted.tasks, is_of_source or event.source == wanted.source
        if is_derived or record.seq in wanted.ids or wanted.covers(event.principal, is_of_source):
            self._take(record)
        elif isinstance(event, ev.Remembered) and event.by_task:
            self._ingested[event.by_task].append(record)

    def _take(self, record: ev.Record) -> None:
        self.found.memories.append(record.seq)
        self._ids.add(record.seq)
        if isinstance(event := record.body, ev.Remembered):
            self.quotes.add([event.text])
            self._libraries.update([(event.role, event.principal)] if event.place else [])


def _of_calls(task: TaskState) -> list[str]:
    return [text for state in task.calls() for text in (words_of(state.call.args), state.text)]


def erase(journal: Journal, key: Key, found: Forgetting, by: str, reason: str) -> None:
    rows = journal.task_rows([*found.tasks, *found.derived])
    if moot := [row for row in rows if row.role == PROPOSER and row.ended_at is None]:  # promotions of what goes
        journal.commit(key, cancellations(journal, moot, by))
        journal.commit(key, [Write(row.id, [ev.TaskEnded("cancelled", "cancelled")]) for row in moot])
        rows = journal.task_rows([row.id for row in rows])
    events = (*(row.seq for row in rows), *found.memories)
    journal.write(key, Write(None, [ev.Forgotten({row.id: row.state for row in rows}, events, by, reason)]))
    # Looked for only now, since until the tombstone more of them could be made.
    tasks, made = {row.id for row in rows}, journal.reports(0, ["note.signed", "genome.stored"])
    if citing := [
        r.seq
        for r in made
        if isinstance(r.body, ev.NoteSigned | ev.GenomeStored) and not tasks.isdisjoint(r.body.cites)
    ]:
        journal.write(key, Write(None, [ev.Forgotten({}, tuple(citing), by, reason)]))
    orphans: dict[int, str | None] = {}  # a restore saved what an erased task wrote
    for record in journal.checkpoints():
        restore = record.body
        if isinstance(restore, ev.CheckpointRestored) and (
            restore.checkpoint in orphans or not journal.records_at([restore.checkpoint])
        ):
            orphans[record.seq] = restore.file.artifact
    if orphans:
        journal.write(
            key, Write(None, [ev.CheckpointsPruned((*orphans,), by)], erased=[*filter(None, orphans.values())])
        )


def scrub_logs(journal: Journal, quotes: Quotes) -> None:
    """Blank the lines that repeat what is erased, in place, since actors hold their logs open."""
    for path in filter(Path.is_file, (journal.home.path / "logs").iterdir()):
        with path.open("r+b") as file:
            end = 0
            for line in file.read().split(b"\n"):
                start, end = end, end + len(line) + 1
                if quotes.stand_in([line.decode(errors="replace")]):
                    file.seek(start)
                    file.write(b"[forgotten]".ljust(len(line))[: len(line)])


def retire(journal: Journal, key: Key, role: str, days: float) -> bool:
    """Erase a role's tasks that ended longer ago, but for the blocked. Whether there were any."""
    cutoff, any_old = time.time() - days * 86_400, False
    while tasks := journal.ended_before(role, cutoff, RETIRED_AT_ONCE):
        erase(journal, key, Forgetting(tasks), key.name, f"{role} keeps tasks for {days:g} days.")
        any_old = True
    return any_old
