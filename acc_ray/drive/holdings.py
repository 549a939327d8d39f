"""What the drive holds: a fold over its events, and the search in it. Any process can keep one."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.errors import JournalDamaged
from acc_ray.core.values import parse_json
from acc_ray.drive.genome import Genome
from acc_ray.drive.standing import Standing
from acc_ray.journal.journal import Journal
from acc_ray.journal.reader import END
from acc_ray.memory.terms import terms_of

PERSONAL, SWARM, DNA, TRIAL = "personal", "swarm", "dna", "trial"
TIERS = (PERSONAL, SWARM, DNA)
LEAST_MATCH, MOST_TERMS, STAR_BONUS = 0.15, 12, 0.1
_KINDS = ("genome.stored", "genomes.removed", "genomes.used")


class Place(NamedTuple):
    tier: str
    owner: str  # an agent, or nobody in the swarm
    id: str


def ancestors_of(control: Control, agent: str) -> list[str]:
    """The agent, the one that it succeeded, and so on."""
    before = {place.successor: id for id, place in control.places.items() if place.successor}
    line = [agent]
    while line[-1] in before:
        line.append(before[line[-1]])
    return line


class Holdings:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._begin(0)

    def _begin(self, erased_at: int) -> None:
        self._cursor, self._erased_at = 0, erased_at
        self.stored: dict[int, ev.GenomeStored] = {}  # all that ever were, by their events
        self.live: dict[Place, int] = {}
        self.standing: Mapping[str, Standing] = defaultdict(Standing)  # by content hash, so in every tier alike
        self.hostile: set[str] = set()
        self._seqs, self._norms = array("q"), array("f")
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("i"))

    def catch_up(self, control: Control, until: int = END) -> "Holdings":
        if (erased_at := control.seqs.get("memory.forgotten", 0)) != self._erased_at:
            self._begin(erased_at)
        self._control = control
        for record in self._journal.reports(self._cursor, _KINDS):
            if record.seq > until:
                break
            self._cursor = record.seq
            self.apply(record.seq, record.body)
        return self

    def apply(self, seq: int, event: ev.Event) -> None:
        match event:
            case ev.GenomeStored():
                self.stored[seq], self.live[place_of(event)] = event, seq
            case ev.GenomesRemoved():
                self.hostile.update(filter(None, [event.hostile]))
                for entry in filter(self.is_live, event.entries):
                    del self.live[place_of(self.stored[entry])]
            case ev.GenomesUsed():
                for standing in (self.standing[each] for each in event.hashes):
                    standing.count(event.score, +1)
                    if event.replaces is not None:
                        standing.count(event.replaces, -1)

    def is_live(self, seq: int) -> bool:
        return seq in self.stored and self.live.get(place_of(self.stored[seq])) == seq

    def signed(self, seq: int) -> ev.GenomeStored:
        if not self._control.is_arbiters(event := self.stored[seq]):
            raise JournalDamaged(f"The genome of event {seq} does not bear the arbiter's signature. Run `acc verify`.")
        return event

    def genome(self, seq: int) -> Genome:
        parts = parse_json(self._journal.artifact((event := self.signed(seq)).artifact))
        return Genome(event.manifest, {k: v for k, v in parts.items() if k not in event.manifest}, event.provenance)

    def search(self, text: str, agent: str | None, principal: str | None) -> Iterator[tuple[int, float]]:
        """The live ones that share enough rare words with the text, best first. None stands for any."""
        line, seen = ancestors_of(self._control, agent) if agent else [], set[str]()
        owners = {PERSONAL: line[:1], DNA: line, SWARM: [""], TRIAL: []}
        for seq, score in self._matches(text):
            event = self.stored[seq]
            is_near = event.owner in owners[event.tier] if agent else event.tier != TRIAL
            is_theirs = principal is None or event.principal in (None, principal)
            if is_near and is_theirs and event.hash not in seen and self.is_live(seq):
                seen.add(event.hash)
                yield seq, score

    def best(self, text: str, agent: str | None, principal: str | None, k: int) -> list[tuple[int, float]]:
        """Among the nearest, stars decide, and what has kept failing is left out."""
        near = (
            (seq, score, self.standing[self.stored[seq].hash]) for seq, score in self.search(text, agent, principal)
        )
        usable = (each for each in near if each[2].encounters < 5 or each[2].rate >= 0.3)
        rated = [(seq, round(score * (1 + STAR_BONUS * s.stars), 4)) for seq, score, s in islice(usable, 4 * k + 8)]
        return sorted(rated, key=lambda each: -each[1])[:k]

    def _matches(self, text: str) -> Iterator[tuple[int, float]]:
        for seq in islice(self.stored, len(self._seqs), None) if len(self.stored) > len(self._seqs) else ():
            for term in (terms := {*terms_of(self.stored[seq].about)}):
                self._postings[term].append(len(self._seqs))
            self._seqs.append(seq)
            self._norms.append(min(len(terms), MOST_TERMS) or 1)
        count, terms = len(self._seqs), {*terms_of(text)}
        weights = np.zeros(count, dtype=np.float32)
        for positions in (self._postings[term] for term in terms if term in self._postings):
            weights[np.array(positions)] += (1 + math.log(count / len(positions))) / (1 + math.log(count)) / 2 + 0.5
        scores = weights / np.sqrt(np.array(self._norms) * max(min(len(terms), MOST_TERMS), 1))
        near = np.flatnonzero(scores >= LEAST_MATCH)[::-1]
        return ((self._seqs[at], float(scores[at])) for at in near[np.argsort(-scores[near], kind="stable")])


def place_of(event: ev.GenomeStored) -> Place:
    return Place(event.tier, event.owner, event.manifest["id"])
