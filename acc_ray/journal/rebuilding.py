"""The state tables as the events make them, compared with the stored ones in memory that does not grow with history."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from acc_ray.journal.engine import Row
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import ControlRow, DecisionRow, Head, TaskRow, chunks, marks
from acc_ray.journal.tables import Tables

Query = Callable[[str, Sequence[object]], list[Row]]
_ROWS: dict[str, Any] = {"tasks": TaskRow, "decisions": DecisionRow, "control": ControlRow}


class Rebuilt:
    def __init__(self, journal: Journal) -> None:
        self._journal, self.tables = journal, Tables(Head())
        self._settled = Counter[str]()

    def recall(self, task_id: str, before: int) -> None:
        """Take up a task again that was let go of, for its retry or its feedback."""
        scratch = Tables(Head())
        for record in takewhile(lambda record: record.seq < before, self._journal.records(0, task_id)):
            scratch.apply(record.seq, record.at, task_id, record.body)
        if task_id in scratch.tasks:
            self.tables.tasks[task_id] = scratch.tasks[task_id]
            self._settled["tasks"] -= 1

    def let_go(self) -> None:
        """Of the rows that are closed, and stored just so."""
        tasks = [row.id for row in self.tables.tasks.values() if row.ended_at is not None]
        decisions = [row.id for row in self.tables.decisions.values() if row.answer]
        for name, ids in (("tasks", tasks), ("decisions", decisions)):
            rebuilt = getattr(self.tables, name)
            for row in _stored(self._journal.db.query, name, ids):
                if rebuilt[row.id] == row:
                    del rebuilt[row.id]
                    self._settled[name] += 1

    def difference(self, query: Query, head: Head, seq: int, link: bytes) -> tuple[int, str] | None:
        for name in _ROWS:
            rebuilt = getattr(self.tables, name)
            found = {row.id: row for row in _stored(query, name, [*rebuilt])}
            if wrong := [(row.seq, id) for id, row in rebuilt.items() if found.get(id) != row]:
                return min(wrong)[0], f"row {min(wrong)[1]!r} of the {name} table does not follow from the events"
            if query(f"SELECT count(*) FROM {name}", ())[0][0] != len(rebuilt) + self._settled[name]:
                return seq, f"the rows of the {name} table are not as many as follow from the events"
        if replace(self.tables.head, format=head.format, seq=seq, hash=link) != head:
            return seq, "the head row does not follow from the events"
        return None


def _stored(query: Query, table: str, ids: Sequence[str]) -> list[Any]:
    rows = (query(f"SELECT * FROM {table} WHERE id IN ({marks(len(some))})", some) for some in chunks(ids))
    return [_ROWS[table](*row) for page in rows for row in page]
