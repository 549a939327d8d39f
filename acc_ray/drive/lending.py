"""Which genomes a grant lets its holder have."""

from collections.abc import Iterator

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.grants import allows, wish_for
from acc_ray.core.keys import ARBITER
from acc_ray.drive.bundle import Files
from acc_ray.drive.genome import signed
from acc_ray.drive.holdings import DNA, SWARM, Holdings, ancestors_of
from acc_ray.journal.journal import Journal

PEER = "peer:"  # before the name of a collective that holds a grant


def covered(control: Control, holdings: Holdings, grant: ev.GrantSigned, now: float) -> Iterator[int]:
    """None that still holds one principal's words. `min_eval` is held against the rate that was measured here."""
    agents = {id for name in control.roles for id in control.role(name).agent_ids} | control.places.keys()
    lines = {agent: ancestors_of(control, agent) for agent in agents}
    for place, seq in [*holdings.live.items()]:
        event = holdings.stored[seq]
        wishes = [("drive", "object", event.hash, 0)] if place.tier in (SWARM, DNA) else []
        if place.tier == SWARM:
            wishes += [("drive", "swarm", control.name, 0), ("drive", "default", "main", 0)]
        elif place.tier == DNA:
            wishes += [("dna", "agent", place.owner, 0)]
            wishes += [
                ("dna", "lineage", id, line.index(place.owner)) for id, line in lines.items() if place.owner in line
            ]
        facts = {"min_eval": holdings.standing[event.hash].rate, "sub": grant.holder}
        domains = event.manifest["applicability"].get("domains")
        if any(
            allows(control, grant, wish_for(scheme, action, kind, id, facts | {"max_hops": hops, "topic": topic}), now)
            for scheme, kind, id, hops in (wishes if event.principal is None else ())
            for action in ("read", "pull")
            for topic in (domains if isinstance(domains, list) and domains else [""])
        ):
            yield seq


def exported(journal: Journal, control: Control, holdings: Holdings, seq: int) -> Files:
    return signed(holdings.genome(seq).files(), journal.key(ARBITER), control.name)
