"""Getting a task to its role, and its result back. Clients do it this way, and so do parents."""

import random
import time

from acc_ray.core.errors import NotRunning
from acc_ray.core.results import Result
from acc_ray.core.roles import PinnedRole
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.runtime.intake import Intake, Submission
from acc_ray.runtime.link import Link
from acc_ray.runtime.recall import Call
from acc_ray.runtime.watcher import Watcher

AWAKE_FRESH_FOR = 0.25
PROBE_ONE_IN = 10


class Dispatcher:
    def __init__(self, journal: Journal, intake: Intake, call: Call | None, in_actor: bool = False) -> None:
        self._journal, self._intake, self._call = journal, intake, call
        self.watcher = Watcher(journal, in_actor)
        self._links: dict[str, Link] = {}
        self._awake: tuple[float, set[str]] = (0, set())

    async def submit(self, submission: Submission, role: PinnedRole) -> Result | None:
        """Returns once the task is durable, or with its result if it was waited for and its agent saw it through."""
        link = self._least_busy(role)
        notice = await link.send(submission) if link else None
        if notice is None or notice.refused:
            await self._intake.accept(submission, role, owner=None)
        return notice.result if notice else None

    async def run(self, submission: Submission, role: PinnedRole) -> Result:
        """The task once it has ended or needs a person."""
        return await self.submit(submission, role) or await self.watcher.settled(submission.task_id, patient=False)

    def close(self) -> None:
        self._call = None
        self.watcher.fail(NotRunning("The collective's handle was closed while this call waited."))

    def _least_busy(self, role: PinnedRole) -> Link | None:
        if self._call is None:
            return None
        if self._awake[0] < (now := time.monotonic()):
            self._awake = now + AWAKE_FRESH_FOR, {*Leases(self._journal).live()}
        links = []
        awake = [agent_id for agent_id in role.working_ids if agent_id in self._awake[1]]
        for agent_id in _well_enough(role, awake) if role.levels else awake:
            if agent_id not in self._links:
                self._links[agent_id] = Link(self._call, agent_id)
            links.append(self._links[agent_id])
        link = min(links, key=lambda link: link.load, default=None)
        return link if link and link.load < float("inf") else None


def _well_enough(role: PinnedRole, agents: list[str]) -> list[str]:
    """The healthiest. Now and then the others get a task instead, or they could never show that they are better."""
    best = min((role.levels.get(agent, 0) for agent in agents), default=0)
    sick = [agent for agent in agents if role.levels.get(agent, 0) > best]
    return sick if sick and random.randrange(PROBE_ONE_IN) == 0 else [agent for agent in agents if agent not in sick]
