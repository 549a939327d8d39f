"""The ended turns of sessions, kept in memory, so that a turn does not cost more for each that came before it."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from acc_ray.core import events as ev
from acc_ray.core.task import TaskState

MAX_BYTES, BYTES_PER_EVENT = 16 * 2**20, 1000


class _Kept(NamedTuple):
    task: TaskState
    ending: ev.Record
    size: int


class Turns:
    """A turn counts only while the table has the same ending for it, so a retry or a forgetting is never missed.

    Feedback that comes later is not in it.
    """

    def __init__(self) -> None:
        self._kept, self._size, self._lock = OrderedDict[str, _Kept](), 0, threading.Lock()

    def get(self, id: str, ended_at: float | None, until: int) -> TaskState | None:
        kept = self._kept.get(id)
        return kept.task if kept and kept.ending.at == ended_at and kept.ending.seq <= until else None

    def keep(self, task: TaskState, records: Sequence[ev.Record]) -> None:
        if not isinstance(records[-1].body, ev.TaskEnded):
            return
        size = sum(BYTES_PER_EVENT + len(ev.encode_event(record.body)) for record in records)
        with self._lock:
            self._size += size - (old.size if (old := self._kept.pop(task.id, None)) else 0)
            self._kept[task.id] = _Kept(task, records[-1], size)
            while self._size > MAX_BYTES:
                self._size -= self._kept.popitem(last=False)[1].size
