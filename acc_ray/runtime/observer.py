"""The observer: tails the journal into live metrics. It writes no event."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.roster import OBSERVER

WINDOW = 60.0
LOOK_BACK = 100_000  # events read at a start, to fill the window again
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoleMetrics:
    """Of the tasks that ended in the last minute. A task's time runs from acceptance to ending, waits included."""

    role: str
    ended: int
    not_completed: int
    p50_ms: float
    p99_ms: float


class Observer:
    def __init__(self, site: Site, on_fenced: Callable[[], None]) -> None:
        self._presence = Presence(site, OBSERVER, on_fenced)
        self._journal = self._presence.journal
        self._cursor = max(self._journal.head().seq - LOOK_BACK, 0)
        self._endings: dict[str, deque[tuple[float, float, bool]]] = defaultdict(deque)  # when, how long, how well
        self._loop = asyncio.create_task(self._tail())

    def metrics(self) -> list[RoleMetrics]:
        self._catch_up()
        figures = []
        for role, endings in sorted(self._endings.items()):
            if times := sorted(seconds for _, seconds, _ in endings):
                p50, p99 = (round(times[int(len(times) * share)] * 1000, 1) for share in (0.5, 0.99))
                figures.append(RoleMetrics(role, len(times), sum(not well for _, _, well in endings), p50, p99))
        return figures

    async def stop(self, drain: float) -> None:
        self._loop.cancel()
        await self._presence.stop()

    async def _tail(self) -> None:
        while True:
            await asyncio.sleep(2)
            try:
                self._catch_up()
            except Exception:
                log.exception("The observer could not read the journal")

    def _catch_up(self) -> None:
        head, oldest = self._journal.head().seq, time.time() - WINDOW
        for role, at, seconds, state in self._journal.endings(self._cursor, head):
            self._endings[role].append((at, seconds, state == "completed"))
        self._cursor = head
        for endings in self._endings.values():
            while endings and endings[0][0] < oldest:
                endings.popleft()
