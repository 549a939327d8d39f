"""The observer: tails the journal into traces, metrics and outbound hooks. It writes no event."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from acc_ray.core.control import Control
from acc_ray.core.errors import AccError
from acc_ray.core.telemetry import Telemetry
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.runtime.chores import repeat
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.roster import OBSERVER
from acc_ray.runtime.staff import agents_needed

if TYPE_CHECKING:
    from acc_ray.telemetry.metrics import Metrics
    from acc_ray.telemetry.tracer import Tracer

WINDOW, EVERY, LAST_EXPORT = 60.0, 1.0, 5.0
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
        self._version, self._telemetry = 0, Telemetry()
        self._tracer: Tracer | None = None
        self._scraped: Metrics | None = None
        self._exporting = asyncio.Lock()
        self._couriers: dict[str, tuple[bytes, asyncio.Task[None]]] = {}  # each with its hook's signature
        chores = {self._follow: EVERY, self._export: EVERY / 4}
        self._loops = [asyncio.create_task(repeat("observer", chore, pause)) for chore, pause in chores.items()]

    def metrics(self) -> list[RoleMetrics]:
        self._catch_up()
        figures = []
        for role, endings in sorted(self._endings.items()):
            if times := sorted(seconds for _, seconds, _ in endings):
                p50, p99 = (round(times[int(len(times) * share)] * 1000, 1) for share in (0.5, 0.99))
                figures.append(RoleMetrics(role, len(times), sum(not well for _, _, well in endings), p50, p99))
        return figures

    async def stop(self, drain: float) -> None:
        """Traces that do not get out now go at the next start."""
        with suppress(OSError, AccError):
            async with asyncio.timeout(LAST_EXPORT):
                await self._follow()
                await self._export()
        loops = [*self._loops, *(loop for _, loop in self._couriers.values())]
        for loop in loops:  # only now, or a request that was cut off would be sent twice
            loop.cancel()
        await asyncio.wait(loops)
        if self._scraped:
            await self._scraped.close()
        await self._presence.stop()

    async def _follow(self) -> None:
        self._catch_up()
        if self._scraped:
            self._scraped.catch_up()
        await self._configure()

    async def _export(self) -> None:
        async with self._exporting:
            if self._tracer:
                await self._tracer.catch_up()

    async def _configure(self) -> None:
        """What it imports costs memory, and so waits until it is asked for."""
        if self._journal.head().control == self._version:
            return
        self._send_hooks(control := self._journal.control())
        if (tracing := control.telemetry.tracing) != self._telemetry.tracing:
            from acc_ray.telemetry.tracer import Tracer

            self._tracer = Tracer(self._journal, control, tracing) if tracing else None
            self._telemetry = self._telemetry.but(tracing=tracing)
        if (address := control.telemetry.metrics_address) != self._telemetry.metrics_address:
            from acc_ray.telemetry.metrics import Metrics

            if self._scraped:
                await self._scraped.close()
            self._scraped = None
            if address:
                agents = partial(agent_states, self._journal)
                metrics = Metrics(self._journal, agents, lambda: self._tracer.cursor if self._tracer else None)
                await metrics.listen(address)
                self._scraped = metrics
        self._version, self._telemetry = control.version, control.telemetry

    def _send_hooks(self, control: Control) -> None:
        wanted = {name: control.signed_hooks[name].signature for name, hook in control.hooks.items() if not hook.role}
        for name in [name for name, (signature, _) in self._couriers.items() if wanted.get(name) != signature]:
            self._couriers.pop(name)[1].cancel()
        for name in wanted.keys() - self._couriers.keys():
            from acc_ray.runtime.courier import Courier

            chore = Courier(self._journal, control, name).catch_up
            self._couriers[name] = wanted[name], asyncio.create_task(repeat(f"hook {name}", chore, EVERY / 4))

    def _catch_up(self) -> None:
        head, oldest = self._journal.head().seq, time.time() - WINDOW
        for ended in news.endings(self._journal, self._cursor, head):
            self._endings[ended.role].append((ended.at, ended.seconds, ended.stands and ended.state == "completed"))
        self._cursor = head
        for endings in self._endings.values():
            while endings and endings[0][0] < oldest:
                endings.popleft()


def agent_states(journal: Journal, control: Control) -> Counter[tuple[str, ...]]:
    roles, leases = [*map(control.role, control.roles)], Leases(journal)
    live, awaited = leases.live(), leases.taken() | agents_needed(roles, {}, ())
    states = ((role.name, id) for role in roles for id in role.agent_ids)
    return Counter((role, "up" if id in live else "down" if id in awaited else "asleep") for role, id in states)
