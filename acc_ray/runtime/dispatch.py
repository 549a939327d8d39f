"""Getting a task to its role, and its result back. Clients do it this way, and so do parents."""

import random
import socket
import time
from functools import partial

from msgspec.structs import replace

from acc_ray.core.errors import NotRunning
from acc_ray.core.results import Result
from acc_ray.core.roles import PinnedRole
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Lease, Leases
from acc_ray.runtime.intake import Intake, Submission, masked
from acc_ray.runtime.link import Link
from acc_ray.runtime.recall import Call
from acc_ray.runtime.shortcut import Shortcut
from acc_ray.runtime.watcher import Watcher

AWAKE_FRESH_FOR = 0.25
PROBE_ONE_IN = 10


class Dispatcher:
    def __init__(self, journal: Journal, intake: Intake, call: Call | None, in_actor: bool = False) -> None:
        self._journal, self._intake, self._call = journal, intake, call
        self.watcher = Watcher(journal, in_actor)
        self._links: dict[str, Link] = {}
        self._awake: dict[str, Lease] = {}
        self._awake_until = 0.0

    async def submit(self, submission: Submission, role: PinnedRole) -> Result | None:
        """Returns once the task is durable, or with its result if it was waited for and its agent saw it through."""
        link = self._least_busy(role)
        submission = replace(submission, request=masked(submission.request))  # the agent knows only its own secrets
        notice = await link.send(submission) if link else None
        if notice is None or notice.refused:
            await self._intake.accept(submission, role, owner=None)
        return notice.result if notice else None

    async def run(self, submission: Submission, role: PinnedRole) -> Result:
        """The task once it has ended or needs a person."""
        return await self.submit(submission, role) or await self.watcher.settled(submission.task_id, patient=False)

    def close(self) -> None:
        links, self._links, self._call = self._links.values(), {}, None
        for link in links:
            link.shortcut.close()
        self.watcher.fail(NotRunning("The collective's handle was closed while this call waited."))

    def _least_busy(self, role: PinnedRole) -> Link | None:
        if self._awake_until < (now := time.monotonic()):
            self._awake, self._awake_until = Leases(self._journal).live(), now + AWAKE_FRESH_FOR
        awake = [agent_id for agent_id in role.working_ids if agent_id in self._awake]
        if self._call is None and any(self._awake[agent_id].host != socket.gethostname() for agent_id in awake):
            return None  # or those of this machine would get all the work
        links = map(self._link_to, _well_enough(role, awake) if role.levels else awake)
        link = min(links, key=lambda link: link.load, default=None)
        return link if link and link.load < float("inf") else None

    def _link_to(self, agent_id: str) -> Link:
        if agent_id not in self._links:
            shortcut = Shortcut(lambda: lease.holder if (lease := self._awake.get(agent_id)) else "")
            self._links[agent_id] = Link(shortcut, partial(self._by_ray, agent_id))
        return self._links[agent_id]

    async def _by_ray(self, agent_id: str, client: str, submissions: bytes) -> bytes:
        if self._call is None:
            raise ConnectionError("This handle has not joined Ray.")
        return bytes(await self._call(agent_id, "exchange", client, submissions))


def _well_enough(role: PinnedRole, agents: list[str]) -> list[str]:
    """The healthiest. Now and then the others get a task instead, or they could never show that they are better."""
    best = min((role.levels.get(agent, 0) for agent in agents), default=0)
    sick = [agent for agent in agents if role.levels.get(agent, 0) > best]
    return sick if sick and random.randrange(PROBE_ONE_IN) == 0 else [agent for agent in agents if agent not in sick]
