"""How a collective stands, from its state tables and leases alone."""

import time
from collections import Counter
from dataclasses import dataclass

from acc_ray.core.display import Displayed, Table
from acc_ray.core.events import ENDED
from acc_ray.core.keys import ARBITER
from acc_ray.core.peers import BRIDGE
from acc_ray.governance.rogue import Score, scores_in
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.runtime.holder import holder_of
from acc_ray.runtime.presence import is_dead
from acc_ray.runtime.roster import members_of
from acc_ray.runtime.staff import agents_needed


@dataclass(frozen=True)
class AgentStatus:
    id: str
    role: str
    state: str  # working, idle, asleep, isolated or down
    tasks: int
    pid: int | None
    node: str | None
    public_key: str
    level: int = 0
    drift: float | None = None  # 1 at its alarm. None while the role has no baseline.
    generation: int = 0
    score: float = 0  # as a rogue, likewise
    why: str = ""  # of that score, or else of its place on the ladder


class Agents(list[AgentStatus], Displayed):
    def tables(self) -> list[Table]:
        columns: tuple[str, ...] = ("id", "role", "state", "tasks", "pid")
        columns += ("level", "generation", "score", "why") if any(agent.why for agent in self) else ()
        return [
            Table("Agents", ("agent", *columns[1:]), [[getattr(agent, name) for name in columns] for agent in self])
        ]


@dataclass(frozen=True)
class Status(Displayed):
    collective: str
    home: str
    running: bool
    lost: bool  # its cluster died, and was not stopped
    cluster: str | None
    ends_with_its_starter: bool
    stopped: str | None  # who set STOP ALL, and why
    agents: Agents
    services: dict[str, int | None]  # the process ids of the arbiter, observer and model; None if down
    tasks: dict[str, int]  # by state
    waiting: dict[str, int]  # by reason
    decisions: int
    events: int
    nats_problem: str = ""

    @property
    def healthy(self) -> bool:
        down = None in self.services.values() or any(agent.state == "down" for agent in self.agents)
        return self.running and not down and "code_unavailable" not in self.waiting and not self.nats_problem

    def tables(self) -> list[Table]:
        services = (f"{name} {'up' if pid else 'down'}" for name, pid in self.services.items())
        facts = {
            "state": f"running on {self.cluster}" if self.running else "not running",
            "note": "Its Ray cluster died. Open tasks go on at the next start." if self.lost else None,
            "STOP ALL": self.stopped,
            "NATS": self.nats_problem,
            "home": self.home,
            "services": ", ".join(services) if self.running else None,
            "tasks": _counted(self.tasks) or "none",
            "waiting on": _counted(self.waiting),
            "open decisions": self.decisions or None,
            "events": self.events,
        }
        return [Table.of(f"Collective {self.collective}", facts), *self.agents.tables()]


def status_of(journal: Journal) -> Status:
    control, head, holder = journal.control(), journal.head(), holder_of(journal)
    leases = Leases(journal).live() if holder else {}
    tasks, waiting, owned = Counter[str](), Counter[str](), Counter[str]()
    for _, state, reason, owner, count in journal.open_counts():
        tasks[state] += count
        waiting[reason] += count if state == "waiting" else 0
        owned[owner] += count
    tasks.update({state: getattr(head, state) for state in ENDED})
    agents, services, taken = Agents(), {}, Leases(journal).taken()
    scores = scores_in(journal) if holder else {}
    awaited = agents_needed([*map(control.role, control.roles)], {}, ())
    for name, kind in [(ARBITER, "arbiter"), *((member.name, member.kind) for member in members_of(control).values())]:
        lease = leases[name] if name in leases and not is_dead(leases[name].holder) else None
        if kind != "agent":
            services[name] = lease.pid if lease else None
            continue
        count, pid, node = (owned[lease.holder], lease.pid, lease.note) if lease else (0, None, None)
        is_asleep = holder and name not in taken and name not in awaited
        state = "asleep" if is_asleep else "down" if not lease else "working" if count else "idle"
        place, score = control.place_of(name), scores.get(name, Score())
        why = str(score) or (place.reason if place.level or place.isolated else "")
        ladder = place.level, score.drift, place.generation, score.value, why
        state = "isolated" if place.isolated and holder else state
        agents.append(AgentStatus(name, name.rpartition("-")[0], state, count, pid, node, control.keys[name], *ladder))
    stopped = f"set by {control.stop.by}. {control.stop.reason}".strip() if control.stop else None
    lost = holder is None and Leases(journal).left_behind()
    return Status(
        collective=control.name,
        home=str(journal.home.path),
        running=holder is not None,
        lost=lost,
        cluster=str(holder) if holder else None,
        ends_with_its_starter=holder is not None and holder.kind in ("private", "in-process"),
        stopped=stopped,
        agents=agents,
        services=services,
        tasks=dict(+tasks),
        waiting=dict(+waiting),
        decisions=sum(row.expires_at is None or row.expires_at > time.time() for row in journal.open_decisions()),
        events=head.seq,
        nats_problem=control.nats_problem if services.get(BRIDGE) else "",
    )


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
