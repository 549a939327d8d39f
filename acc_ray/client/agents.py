"""A person's hand on one agent: its place on the ladder, and the runtime evidence against it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from acc_ray.client.channel import Channel, operator_name, operator_reason
from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput
from acc_ray.core.values import JsonObject
from acc_ray.governance import evidence, secrets
from acc_ray.governance.changes import change, moving
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases

MAX_NUDGE_CHARS = 2000


class AgentHandle:
    def __init__(self, channel: Channel, id: str) -> None:
        self._channel, self._journal = channel, channel.journal
        self.id = self._journal.control().place_of(str(id)).agent

    def nudge(self, text: str, *, by: str | None = None) -> None:
        """Add to its system prompt, until it next comes down to level 0. Empty text ends that."""
        if len(text) > MAX_NUDGE_CHARS:
            raise BadInput(f"A nudge may have {MAX_NUDGE_CHARS:,} characters. Put more in the role's instructions.")
        nudge, who = operator_reason(self._journal, text.strip()), operator_name(by)
        self._change(lambda control: [replace(control.place_of(self.id), nudge=nudge, by=who)])

    def set_level(self, level: int, reason: str = "", *, by: str | None = None) -> None:
        """Level 0 also says that its role's answers are sound as they now are, so drift gets a new baseline."""
        who, why = operator_name(by), operator_reason(self._journal, reason)

        def events(control: Control) -> list[ev.Event]:
            place, *keys = moving(self._journal, control, self.id, level, who, why or f"Set by {who}.")
            return [replace(place, vouched_at=control.version, behaviour=None) if level == 0 else place, *keys]

        self._change(events)

    def isolate(self, reason: str = "", *, lift: bool = False, by: str | None = None) -> None:
        """Once this returns, no call of its is cleared. Its tasks go to its siblings, or wait."""
        who, why = operator_name(by), operator_reason(self._journal, reason)
        changes = {"isolated": not lift, "by": who, "reason": why or f"Set by {who}."}
        self._change(lambda control: [replace(control.place_of(self.id), **changes)])

    def findings(self) -> Sequence[ev.Finding]:
        signed = self._journal.control().evidence.get(self.id)
        return signed.findings if signed else ()

    def clear_findings(self, *, by: str | None = None) -> None:
        self._change(lambda _: [ev.EvidenceSigned(self.id, (), False, operator_name(by))])

    def _change(self, make: Callable[[Control], Sequence[ev.Event]]) -> None:
        change(self._journal, make)
        self._channel.forget_roles()


@dataclass
class Ingested:
    events: int = 0
    unreadable: int = 0
    elsewhere: int = 0  # of no pod that runs an agent
    broken: Counter[str] = field(default_factory=Counter)


def ingest(
    journal: Journal, events: Iterable[JsonObject], enforce: bool, programs: Sequence[str], by: str | None
) -> Ingested:
    """Monitors name a pod and not a process, so an event counts against every agent that runs in it."""
    control, found, tally = journal.control(), defaultdict[str, list[ev.Finding]](list), Ingested()
    pods = {lease.id: lease.host for lease in Leases(journal).all() if control.has_agent(lease.id)}
    secrets.learn(control.secret_names())
    for event in events:
        tally.events += 1
        try:
            if (seen := evidence.sighting_in(event)) is None:
                continue
        except ValueError:
            tally.unreadable += 1
            continue
        source, sighting = seen
        named = [sighting.agent] if control.has_agent(sighting.agent) else []
        agents = named or [agent for agent, pod in pods.items() if pod == sighting.pod]
        finding = evidence.finding_of(source, sighting._replace(target=secrets.mask(sighting.target)), programs)
        tally.elsewhere += not agents
        tally.broken.update([finding.rule] if finding.rule and agents else [])
        for agent in agents:
            found[agent].append(finding)

    def changes(now: Control) -> list[ev.Event]:
        made: list[ev.Event] = []
        for agent, new in found.items():
            old = now.evidence.get(agent) or ev.EvidenceSigned(agent, (), False, "")
            stands = evidence.merged(old.findings, new), enforce or bool(old.enforced and now.broken_by(agent))
            made += [ev.EvidenceSigned(agent, *stands, operator_name(by))] * (stands != (old.findings, old.enforced))
        return made

    change(journal, changes)
    return tally
