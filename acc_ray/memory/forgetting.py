"""What to erase, once a task, a principal or a source is to be forgotten: those, and all that was made of them."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.keys import Key
from acc_ray.core.task import TaskState
from acc_ray.core.values import words_of
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal

QUOTE_WORDS = 4
RETIRED_AT_ONCE = 5000


@dataclass
class Forgetting(Displayed):
    tasks: list[str] = field(default_factory=list)  # that were asked for
    derived: list[str] = field(default_factory=list)  # that recalled or read those, and repeat them
    memories: list[int] = field(default_factory=list)  # texts, parts of documents and notes
    still_open: list[str] = field(default_factory=list)  # and so not erased

    def tables(self) -> list[Table]:
        facts = {"tasks": self.tasks, "tasks that repeat them": self.derived, "still open": self.still_open}
        return [
            Table.of(
                "Forgotten",
                {name: ", ".join(ids) for name, ids in facts.items()} | {"other memories": len(self.memories)},
            )
        ]


class Search:
    """One pass over the journal. `quotes` ends up holding the phrases of all that it found."""

    def __init__(self, journal: Journal, tasks: Sequence[str], principal: str | None, source: str | None) -> None:
        self.found, self.quotes = Forgetting(), set[str]()
        self._journal, self._principal, self._source = journal, principal, source
        self._named, self._ids, self._sessions = {*tasks}, set[int](), set[tuple[str, str, str | None]]()
        self._documents = False
        for record in self._beginnings():
            if isinstance(record, tuple):
                self._judge_task(*record)
            else:
                self._judge_memory(record)

    def _beginnings(self) -> Iterator[ev.Record | tuple[int, TaskState]]:
        """Tasks as they end, so that each comes after whatever it may have recalled. Then those that have not ended."""
        records = self._journal.records(kinds=("task.ended", "memory.remembered", "note.signed"))
        while page := [*islice(records, 500)]:
            tasks = self._tasks([record.task_id for record in page if record.task_id])
            yield from (tasks[record.task_id] if record.task_id else record for record in page)
        yield from self._tasks(self._journal.open_ids()).values()

    def _tasks(self, ids: list[str]) -> dict[str, tuple[int, TaskState]]:
        seq_of = {row.id: row.seq for row in self._journal.task_rows(ids)}
        return {task.id: (seq_of[task.id], task) for task in self._journal.tasks([*seq_of])}

    def _judge_task(self, seq: int, task: TaskState) -> None:
        if seq in self._ids:
            return
        request = task.request
        session = (request.role, request.principal, request.session)
        has_seen = bool(task.recalled and self._ids.intersection(hit.id for hit in task.recalled.hits))
        is_tainted = self._has_source(task.taint) or bool(
            self._source and has_seen and task.recalled and task.recalled.taint
        )
        has_seen |= session in self._sessions or (
            self._documents and any(c.call.tool == "doc_retrieve" for c in task.calls())
        )
        is_named = task.id in self._named or request.principal == self._principal or is_tainted
        if not (
            is_named or (has_seen and self.quotes & (phrases(_produced(task)) - phrases([words_of(request.input)])))
        ):
            return
        if task.ended is None:
            self.found.still_open.append(task.id)
            return
        (self.found.tasks if is_named else self.found.derived).append(task.id)
        self._ids.add(seq)
        self._sessions.update([session] if request.session else [])
        if is_named:
            said = [task.feedback.comment, words_of(task.feedback.output)] if task.feedback else []
            self.quotes |= phrases([words_of(request.input), *_produced(task), *said])

    def _judge_memory(self, record: ev.Record) -> None:
        event = record.body
        assert isinstance(event, ev.Remembered | ev.NoteSigned)
        if isinstance(event, ev.NoteSigned):
            is_found = not {*self.found.tasks, *self.found.derived}.isdisjoint(event.cites)
        else:
            is_found = event.source == self._source or event.by_task in self._named or self._has_source(event.taint)
        if is_found or (event.principal is not None and event.principal == self._principal):
            self.found.memories.append(record.seq)
            self._ids.add(record.seq)
            if isinstance(event, ev.Remembered):
                self.quotes |= phrases([event.text])
                self._documents |= bool(event.place)

    def _has_source(self, taint: Iterable[str]) -> bool:
        source = self._source
        return source is not None and any(
            source in (label, label.partition(" (")[0]) or label.endswith(f"({source})") for label in taint
        )


def phrases(texts: Iterable[str]) -> set[str]:
    """What would give a text away: runs of words, a short text whole, and words such as numbers and addresses."""
    found = set()
    for text in texts:
        words = re.findall(r"\w+(?:[@.-]\w+)*", text.casefold())
        runs = (words[start : start + QUOTE_WORDS] for start in range(len(words) - QUOTE_WORDS + 1))
        found |= {" ".join(run) for run in runs if sum(len(word) > 3 for word in run) >= 2}
        found |= {word for word in words if len(word) >= 12 or (len(word) >= 4 and re.search(r"[\d@]", word))}
    return found


def _produced(task: TaskState) -> list[str]:
    calls = (text for state in task.calls() for text in (words_of(state.call.args), state.text))
    return [task.streamed, *(turn.text for turn in task.turns), *calls]


def erase(journal: Journal, key: Key, found: Forgetting, by: str, reason: str) -> None:
    rows = journal.task_rows([*found.tasks, *found.derived])
    events = (*(row.seq for row in rows), *found.memories)
    journal.write(key, Write(None, [ev.Forgotten({row.id: row.state for row in rows}, events, by, reason)]))


def scrub_logs(journal: Journal, quotes: set[str]) -> None:
    """Blank the lines that repeat what was erased, in place, since actors hold their logs open."""
    for path in (journal.home.path / "logs").iterdir():
        with path.open("r+b") as file:
            end = 0
            for line in file.read().split(b"\n"):
                start, end = end, end + len(line) + 1
                if quotes & phrases([line.decode(errors="replace")]):
                    file.seek(start)
                    file.write(b"[forgotten]".ljust(len(line))[: len(line)])


def expired(journal: Journal, role: str, days: float) -> Forgetting:
    """A role's tasks that ended longer ago, but for the blocked, and the notes that quote them."""
    tasks = journal.ended_before(role, time.time() - days * 86_400, RETIRED_AT_ONCE)
    notes = journal.records(kinds=["note.signed"]) if (ids := {*tasks}) else ()
    citing = [r.seq for r in notes if isinstance(r.body, ev.NoteSigned) and not ids.isdisjoint(r.body.cites)]
    return Forgetting(tasks, memories=citing)
