"""Putting genomes into a tier. A newer version supersedes, counters and sets merge, and else both are kept."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import BadInput
from acc_ray.core.values import as_text
from acc_ray.drive.checks import problems_in
from acc_ray.drive.genome import LAST_WRITE, Genome
from acc_ray.drive.holdings import Holdings, Place
from acc_ray.drive.versions import order_of
from acc_ray.governance.changes import change
from acc_ray.journal.journal import Journal


@dataclass(frozen=True)
class Placing:
    genome: Genome
    tier: str
    owner: str = ""
    principal: str | None = None  # whose words it holds, and whose tasks alone it advises
    cites: tuple[str, ...] = ()  # the tasks with which it is forgotten
    source: str = ""

    @classmethod
    def of(cls, holdings: Holdings, seq: int) -> "Placing":
        event = holdings.stored[seq]
        return cls(holdings.genome(seq), event.tier, event.owner, event.principal, event.cites, event.source)

    def event(self, by: str) -> ev.GenomeStored:
        genome = self.genome
        shown = (
            genome.hash,
            genome.manifest | {"content_hash": genome.hash},
            genome.provenance,
            genome.about,
            genome.advice,
        )
        return ev.GenomeStored(self.tier, self.owner, *shown, by, self.principal, self.cites, self.source)


def place(journal: Journal, holdings: Holdings, placings: Sequence[Placing], what: str, by: str) -> list[Placing]:
    """All or none. Returns what was new, as it was stored."""
    done: list[Placing] = []

    def make() -> Sequence[ev.Event]:
        done.clear()
        fresh: dict[Place, Placing] = {}

        def holder(at: Place) -> Placing | None:
            return fresh.get(at) or (Placing.of(holdings, holdings.live[at]) if at in holdings.live else None)

        for placing in placings:
            if problems := problems_in(placing.genome, holdings.hostile):
                raise BadInput(f"{placing.genome.id} was not stored. {' '.join(problems.values())}")
            if settled := _settled(placing, holder):
                fresh[Place(settled.tier, settled.owner, settled.genome.id)] = settled
                done.append(settled)
        return [each.event(by) for each in done]

    write(journal, holdings, make, what, by, lambda: [each.genome.content for each in done])
    return done


def write(
    journal: Journal,
    holdings: Holdings,
    make: Callable[[], Sequence[ev.Event]],
    what: str,
    by: str,
    contents: Callable[[], list[bytes]] = list,
) -> None:
    """With a control event, which tells agents to look and puts concurrent writers in order."""
    artifacts: list[bytes] = []

    def events(control: Control) -> Sequence[ev.Event]:
        holdings.catch_up(control)
        made, artifacts[:] = make(), contents()
        count = sum(
            sum(map(holdings.is_live, each.entries)) if isinstance(each, ev.GenomesRemoved) else 1 for each in made
        )
        return [*made, ev.DriveChanged(what, count, by)] if made else []

    change(journal, events, artifacts)
    holdings.catch_up(journal.control())


def _settled(placing: Placing, holder: Callable[[Place], Placing | None]) -> Placing | None:
    """None if the tier has it, or something newer."""
    new = placing.genome
    if (held := holder(Place(placing.tier, placing.owner, new.id))) is None:
        return placing
    old, is_later = held.genome, order_of(new.version) > order_of(held.genome.version)
    if new.hash == old.hash:
        return placing if is_later or (new.version == old.version and new.about != old.about) else None
    if new.hash in old.manifest["supersedes"] and not is_later:
        return None
    if (strategy := new.manifest["merge_strategy"]) == old.manifest["merge_strategy"] != LAST_WRITE:
        newest = max(old, new, key=lambda each: (order_of(each.version), as_text(each.parts)))  # whichever came first
        merged = newest.but(crdt_state=_merged(strategy, old, new))
        cites = (*dict.fromkeys([*held.cites, *placing.cites]),)
        return None if merged.hash == old.hash else replace(placing, genome=_after(merged, old), cites=cites)
    if is_later or old.hash in new.manifest["supersedes"]:
        return replace(placing, genome=_after(new, old))
    if order_of(new.version) < order_of(old.version):
        return None
    authors = (each.get("name") or each.get("id") for each in new.manifest["authors"])
    author = re.sub(r"[^A-Za-z0-9]+", "-", str(next(filter(None, authors), "")))[:32].strip("-") or "unknown"
    copy = new.but(id=f"{new.id[:100]}-conflict-{new.hash[7:15]}-{author}").descended(old, "conflict-copy")
    return _settled(replace(placing, genome=copy), holder)


def _after(new: Genome, old: Genome) -> Genome:
    hashes = [*old.manifest["supersedes"], *new.manifest["supersedes"], old.hash]
    return new.but(supersedes=[each for each in dict.fromkeys(hashes) if each != new.hash][-100:])


def _merged(strategy: str, *genomes: Genome) -> dict[str, object]:
    states = [genome.manifest["crdt_state"] or {} for genome in genomes]
    if strategy == "crdt-set":
        return {"members": sorted({member for state in states for member in state.get("members", ())})}
    return {writer: max(state.get(writer, 0) for state in states) for each in states for writer in each}
