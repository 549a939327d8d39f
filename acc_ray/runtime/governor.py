"""The arbiter's chores of governing. They read the journal on threads, and none is on a task's path."""

import asyncio
import logging
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from acc_ray.core import events as ev
from acc_ray.drive import snapshots
from acc_ray.governance import proposals
from acc_ray.governance.rogue import Heartbeats
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import LEASE_SECONDS, Leases
from acc_ray.runtime.chores import repeat
from acc_ray.runtime.rule_learner import RuleLearner
from acc_ray.runtime.staff import Host
from acc_ray.runtime.supervisor import Supervisor
from acc_ray.runtime.tuning import Tuning

LOOK_EVERY, LEARN_EVERY, SNAPSHOT_LOOK_EVERY = 0.5, 2.0, 600.0
SUSPECT = 2.0  # the phi from which a process is looked at. That is harmless to one that is merely busy.
log = logging.getLogger(__name__)


class Governor:
    def __init__(self, journal: Journal, host: Host) -> None:
        self._journal, self._host, self._leases = journal, host, Leases(journal)
        self._control, self._cursor = journal.control(), journal.head().seq
        self.supervisor, self._learner = Supervisor(journal), RuleLearner(journal)
        self._tuning = Tuning(journal, lambda agent: self.supervisor.conduct[agent].drift or 0)
        self._beats: dict[str, Heartbeats] = defaultdict(lambda: Heartbeats(LEASE_SECONDS / 5))
        self._threads = ThreadPoolExecutor(2, "governor")
        chores = {
            self._look: LOOK_EVERY,
            self._listen: LOOK_EVERY,
            self._learn: LEARN_EVERY,
            self._snapshot: SNAPSHOT_LOOK_EVERY,
        }
        self._loops = [asyncio.create_task(repeat("arbiter", chore, pause)) for chore, pause in chores.items()]

    async def stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await asyncio.wait(self._loops)
        await asyncio.to_thread(self._threads.shutdown)  # so that nothing is written after the last seal

    async def _look(self) -> None:
        await asyncio.wrap_future(self._threads.submit(self._govern))

    def _govern(self) -> None:
        proposals.carry_out(self._journal, _in_the_drive)
        head = self._journal.head()
        if head.control != self._control.version:
            self._control = self._journal.control()
        after, self._cursor = self._cursor, head.seq
        ended = [each for each in news.endings(self._journal, after, head.seq) if each.stands]
        self.supervisor.look(self._control, after, head.seq, ended)
        self._tuning.look(self._control, [each.task_id for each in ended])

    async def _learn(self) -> None:
        began = time.monotonic()
        await asyncio.wrap_future(self._threads.submit(self._learner.look))
        await asyncio.sleep(20 * (time.monotonic() - began))  # it gets a twentieth of a core at most

    async def _snapshot(self) -> None:
        await asyncio.wrap_future(
            self._threads.submit(snapshots.take_if_due, self._journal, self._control, time.time())
        )

    async def _listen(self) -> None:
        """Ray starts a successor for a process that is ended."""
        leases, now = self._leases.all(), time.monotonic()
        for holder in self._beats.keys() - {lease.holder for lease in leases}:
            del self._beats[holder]
        for lease in (lease for lease in leases if self._control.has_agent(lease.id)):
            (beats := self._beats[lease.holder]).hear(lease.expires_at, now)
            conduct = self.supervisor.conduct[lease.id]
            conduct.phi = beats.phi(now)
            if conduct.phi > SUSPECT and await self._host.end_if_frozen(lease):
                log.warning("%s was frozen, and is replaced.", lease.id)
                conduct.freezes, conduct.sound = conduct.freezes + 1, 0


def _in_the_drive(journal: Journal, asked: ev.DecisionRequested, answer: ev.DecisionAnswered) -> None:
    from acc_ray.runtime.installing import carry_out

    carry_out(journal, asked, answer)
