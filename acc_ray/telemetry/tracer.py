"""Follows the journal and exports each task that ends. Its cursor moves only once the receiver has the spans."""

import logging
from collections.abc import Iterator

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import JournalDamaged
from acc_ray.core.telemetry import Tracing
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.telemetry import otlp
from acc_ray.telemetry.context import Places
from acc_ray.telemetry.spans import Spans

CURSOR = "traces.cursor"
EVENTS_AT_ONCE = 3000
MAX_SPANS, MAX_CONTENT_CHARS = 2000, 500_000  # in a request, which then stays under the 4 MiB that receivers take
log = logging.getLogger(__name__)


class Tracer:
    def __init__(self, journal: Journal, control: Control, tracing: Tracing) -> None:
        self._journal, self._name, self._tracing = journal, control.name, tracing
        self._places = Places(journal, control.uuid)
        self.cursor = max(int(journal.db.read_file(CURSOR) or 0), tracing.since)

    async def catch_up(self) -> None:
        """Raises ConnectionError, and goes on from there the next time."""
        head = self._journal.head().seq
        while self.cursor < head:
            for spans, until in self._requests(min(head, self.cursor + EVENTS_AT_ONCE)):
                if len(spans):
                    try:
                        await otlp.send(self._tracing, spans.request)
                    except otlp.Unwanted as error:
                        log.error("%d spans were dropped, as too large for the receiver: %s", len(spans), error)
                    self._journal.db.write_file(CURSOR, str(until).encode())
                self.cursor = until

    def _requests(self, until: int) -> Iterator[tuple[Spans, int]]:
        endings = [(ended.seq, ended.task_id) for ended in news.endings(self._journal, self.cursor, until)]
        histories = self._histories([task_id for _, task_id in endings], until)
        spans = Spans(self._tracing, self._name, self._places)
        for seq, task_id in endings:
            if records := [record for record in histories.get(task_id, ()) if record.seq <= seq]:  # else forgotten
                spans.add_attempt(records)
            if len(spans) >= MAX_SPANS or spans.content_chars >= MAX_CONTENT_CHARS:
                yield spans, seq
                spans = Spans(self._tracing, self._name, self._places)
        yield spans, until

    def _histories(self, ids: list[str], until: int) -> dict[str | None, list[ev.Record]]:
        try:
            return self._journal.histories(ids, until)
        except JournalDamaged as error:  # one task must not hold up the traces of all others
            if len(ids) == 1:
                log.error("Task %s has no trace: %s", ids[0], error)
            return {k: v for id in ids if len(ids) > 1 for k, v in self._histories([id], until).items()}
