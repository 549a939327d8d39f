"""The arbiter's care of the other actors: it starts them, wakes agents for work and lets idle ones sleep."""

import asyncio
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from acc_ray.core.keys import ARBITER
from acc_ray.core.roles import PinnedRole
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import CLUSTER, Lease, Leases
from acc_ray.runtime.roster import Member, members_of

TASKS_PER_AGENT = 64  # beyond which one more is woken
WARM_START = 8  # agents. A collective with no more than these starts them all.
LOOK_EVERY = 0.5  # for timers and leases, neither of which moves the journal's head
ASK_AGAIN = 5.0
PATIENCE = 30.0  # with an actor that has no lease: Ray may be restarting it
DRAIN = 30.0


class Host(Protocol):
    """Whatever runs the actors."""

    async def ensure(self, member: Member, wait: bool = True) -> None: ...

    async def dismiss(self, name: str, drain: float) -> None: ...

    async def end_if_frozen(self, lease: Lease) -> bool: ...


class Staff:
    def __init__(self, journal: Journal, host: Host) -> None:
        self._journal, self._leases, self._host = journal, Leases(journal), host
        self.idle: set[str] = set()  # agents that have offered to sleep
        self._missing: dict[str, tuple[float, float]] = {}  # since when, and when to ask for it again
        self._summoned: set[str] = set()
        self._outdated: set[str] = set()  # those that the ladder gives a new process
        self._members: dict[str, Member] = {}
        self._roles: list[PinnedRole] = []
        self._version = self._seen = 0
        self._look_at = 0.0

    async def start(self) -> None:
        """Returns once the services answer, and the agents that begin awake."""
        self._read(self._journal.head().control)
        await self.dismiss(self._present() - self._members.keys(), DRAIN)
        agents = {name for name, member in self._members.items() if member.kind == "agent"}
        asleep = agents - agents_needed(self._roles, {}, ()) if len(agents) > WARM_START else set()
        await asyncio.gather(*(self._host.ensure(each) for name, each in self._members.items() if name not in asleep))

    async def stop(self, drain: float) -> None:
        self._read(self._journal.head().control)
        agents = {name for name, member in self._members.items() if member.kind == "agent"}
        await self.dismiss(agents, drain)  # first, since they may need the model to finish
        await self.dismiss({*self._members, *self._present()} - agents, 0)

    def summon(self, names: Iterable[str]) -> None:
        self._summoned.update(names)

    async def reconcile(self) -> float:
        """Returns for how long it should now be left alone, so that a long queue is not counted all the time."""
        head, now = self._journal.head(), time.monotonic()
        if head.seq == self._seen and now < self._look_at:
            return 0
        self._seen, self._look_at = head.seq, now + LOOK_EVERY
        self._read(head.control)
        if leaving := self._present() - (self._members.keys() - self._outdated):
            await self.dismiss(leaving, DRAIN)
            self._outdated -= leaving
            self.summon(leaving)
        awake, began = self._leases.live().keys(), time.monotonic()
        is_full = not self.idle and self._members.keys() <= awake
        needed = agents_needed(self._roles, {} if is_full else self._journal.load(time.time(), head.control), awake)
        needed |= {name for name, member in self._members.items() if member.kind != "agent"} | self._summoned
        sleepers, self.idle, self._summoned = self.idle - needed, set(), set()
        missing = self._members.keys() & (needed | self._leases.taken() | self._missing.keys()) - awake
        self._missing = {name: self._missing.get(name, (now, now)) for name in missing}
        counted = time.monotonic() - began
        hung = {name for name, (since, _) in self._missing.items() if now - since > PATIENCE}
        await asyncio.gather(self.dismiss(hung, 0), self.dismiss(sleepers, DRAIN))
        for name, (since, due) in self._missing.items():
            if name in hung or now >= due:
                self._missing[name] = now if name in hung else since, now + ASK_AGAIN
                await self._host.ensure(self._members[name], wait=False)
        return min(10 * counted, LOOK_EVERY)

    def _read(self, version: int) -> None:
        if version != self._version:
            control = self._journal.control()
            self._version, self._members = version, members_of(control)
            self._roles = [*map(control.role, control.roles)]
            self._outdated = {*filter(control.must_restart, control.places)}
            self.summon(place.successor for place in control.places.values() if place.agent in self._present())

    def _present(self) -> set[str]:
        return (self._leases.taken() | self._missing.keys()) - {CLUSTER, ARBITER}

    async def dismiss(self, names: set[str], drain: float) -> None:
        await asyncio.gather(*(self._host.dismiss(name, drain) for name in names))


def agents_needed(roles: Sequence[PinnedRole], load: Mapping[str, int], awake: Collection[str]) -> set[str]:
    """Each role's minimum, and as many as its work calls for, the healthy and then the awake first."""
    needed: set[str] = set()
    for role in roles:
        count = math.ceil(load.get(role.name, 0) / min(role.max_parallel_tasks, TASKS_PER_AGENT))
        if count or role.min_replicas:
            kept, others = role.working_ids[: role.min_replicas], role.working_ids[role.min_replicas :]
            first = sorted(others, key=lambda id: (role.levels.get(id, 0), id not in awake))
            needed.update(kept, first[: max(count - len(kept), 0)])
    return needed
