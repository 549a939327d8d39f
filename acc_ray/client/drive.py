"""The drive, as an operator uses it."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from acc_ray.client import evolution
from acc_ray.client.channel import Channel, operator_name
from acc_ray.client.follow import gist
from acc_ray.client.grants import Grants
from acc_ray.config.project import StrPath
from acc_ray.core import events as ev
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.keys import ARBITER
from acc_ray.core.memories import about
from acc_ray.core.values import JsonObject, checked_input, checked_name, words_of
from acc_ray.drive import bundle, lending, quarantine, snapshots
from acc_ray.drive.checks import problems_of
from acc_ray.drive.distilling import distil
from acc_ray.drive.genome import MANIFESTS, MAX_BYTES, Genome, signer_of
from acc_ray.drive.holdings import DNA, PERSONAL, SWARM, TIERS, Holdings, Place, ancestors_of, place_of
from acc_ray.drive.placing import Placing, place, write
from acc_ray.drive.snapshots import Snapshot
from acc_ray.governance import secrets
from acc_ray.journal.commit import Write


@dataclass(frozen=True)
class Entry:
    """A genome in one tier."""

    entry: int
    id: str
    version: str
    tier: str
    owner: str
    stars: int
    encounters: int
    success_rate: float
    hash: str
    advice: str
    match: float = 0


@dataclass
class Harness:
    genomes: Sequence[Entry]
    score: float | None = None

    @property
    def advice(self) -> str:
        return "\n\n".join(each.advice for each in self.genomes)

    def record(self, score: float) -> None:
        """From 0 to 1, where 0.6 is a success."""
        if not isinstance(score, int | float) or not 0 <= score <= 1:
            raise BadInput(f"A score is from 0 to 1, not {score!r:.40}.")
        self.score = float(score)


@dataclass
class Ingested:
    stored: list[str] = field(default_factory=list)
    quarantined: list[str] = field(default_factory=list)  # the ids of their entries
    refused: list[str] = field(default_factory=list)  # why, for each that a sync passed over


class Drive:
    """`team.drive`. A genome is named by its id, by `id@version`, by its hash or by its entry's number."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal
        self._holdings, self._lock = Holdings(channel.journal), threading.RLock()

    def add(self, *genomes: Genome, tier: str = SWARM, agent: str = "", by: str | None = None) -> list[Entry]:
        """Genomes of your own making. Returns those that were new."""
        with self.held():
            return self._placed(
                [Placing(each, *self._where(tier, agent), source="own") for each in genomes], "added", by
            )

    def scan(self, role: str | None = None, *, by: str | None = None) -> list[Entry]:
        """Distil what went well into each agent's personal tier."""
        with self.held() as holdings:
            control = self._channel.control()
            return self._placed(
                [*distil(self._journal, control, holdings, [role] if role else [*control.roles])], "distilled", by
            )

    def query(self, text: object, k: int = 5, *, agent: str | None = None, principal: str | None = None) -> list[Entry]:
        """The best matches in every tier, or those that one agent would be shown for one principal."""
        if not isinstance(k, int) or not 1 <= k <= 1000:
            raise BadInput(f"k must be from 1 to 1,000, not {k!r}.")
        with self.held() as holdings:
            found = holdings.best(about(words_of(checked_input(text))), agent, principal, k)
            return [self._entry(seq, score) for seq, score in found]

    def entries(self, tier: str | None = None) -> list[Entry]:
        if tier not in (None, *TIERS):
            raise BadInput(f"{tier!r} is no tier. {suggest(str(tier), TIERS)}")
        with self.held() as holdings:
            return [self._entry(seq) for at, seq in holdings.live.items() if at.tier in ([tier] if tier else TIERS)]

    def genome(self, name: str | int) -> Genome:
        with self.held() as holdings:
            return holdings.genome(self.find(name)[0])

    def promote(self, name: str | int, to: str = SWARM, *, agent: str = "") -> str:
        """Returns the id of the decision that it takes."""
        with self.held() as holdings:
            seq = min(self.find(name), key=lambda seq: holdings.stored[seq].tier == to)
            tier, owner = self._where(to, agent or holdings.stored[seq].owner * (to != SWARM), may_be_retired=True)
            return quarantine.propose_promotion(self._journal, holdings, seq, tier, owner)

    def remove(self, name: str | int, *, by: str | None = None) -> int:
        """From every tier, or from one if it is named by its entry. A snapshot can bring it back."""
        with self.held() as holdings:
            places = {place_of(holdings.stored[seq]) for seq in self.find(name)}
            # Its earlier versions too, or forgetting the newest would bring one back.
            removed = ev.GenomesRemoved(tuple(seq for seq, each in holdings.stored.items() if place_of(each) in places))
            write(self._journal, holdings, lambda: [removed], "removed", operator_name(by))
            return len(places)

    def retract(self, task_ids: Sequence[str], by: str) -> None:
        """Take out of the personal tiers what was distilled from tasks whose verdict has changed."""
        with self.held() as holdings:
            own, ids = [(seq, each) for seq, each in holdings.stored.items() if each.tier == PERSONAL], {*task_ids}
            if stale := tuple(seq for seq, each in own if holdings.is_live(seq) and ids.intersection(each.cites)):
                write(self._journal, holdings, lambda: [ev.GenomesRemoved(stale)], "retracted", by)

    def lineage(self, name: str) -> list[JsonObject]:
        """Of an agent, its DNA from the nearest ancestor on. Of a genome, all its versions and copies."""
        with self.held() as holdings:
            control = self._channel.control()
            if control.has_agent(name) or name in control.places:
                dna = self.entries(DNA)
                line = enumerate(ancestors_of(control, name))
                return [{"agent": id, "depth": n, "genomes": [e.id for e in dna if e.owner == id]} for n, id in line]
            id = holdings.stored[self.find(name)[0]].manifest["id"]
            return [
                {
                    "entry": seq,
                    "id": e.manifest["id"],
                    "version": e.manifest["version"],
                    "tier": e.tier,
                    "owner": e.owner,
                }
                | {"live": holdings.is_live(seq), "source": e.source, "by": e.by, "hash": e.hash[:19]}
                | {"supersedes": [each[:19] for each in e.manifest["supersedes"]], "tasks": [*e.cites]}
                for seq, e in holdings.stored.items()
                if e.manifest["id"] == id or e.manifest["id"].startswith(f"{id}-conflict-")
            ]

    def status(self) -> JsonObject:
        entries = self.entries()
        changes = [r for r in self._journal.reports(0, ["drive.changed"]) if isinstance(r.body, ev.DriveChanged)][-10:]
        counts = dict.fromkeys(TIERS, 0) | Counter(each.tier for each in entries)
        return counts | {
            "objects": len({each.hash for each in entries}),
            "proven": len({each.hash for each in entries if each.stars >= 3}),
            "snapshots": len(self.snapshots()),
            "changes": [f"{clock(record.at)} {gist(record.body)}" for record in changes],
        }

    # In and out

    def ingest(self, path: StrPath, *, tier: str = SWARM, agent: str = "", by: str | None = None) -> Ingested:
        """A genome's folder, or any folder above some. All but what this collective signed goes to quarantine."""
        return self._ingest(_folders_in(Path(path)), quarantine.FILE, tier, agent, by)

    def export(self, folder: StrPath, *names: str | int) -> list[Path]:
        """Signed, each in a folder of its own. By default, the swarm tier."""
        with self.held() as holdings:
            swarm = (seq for at, seq in holdings.live.items() if at.tier == SWARM)
            control, written = self._channel.control(), []
            for seq in [self.find(name)[0] for name in names] or swarm:
                if (event := holdings.stored[seq]).principal is not None:
                    raise BadInput(f"{event.manifest['id']} quotes one principal's tasks. Promote it first.")
                written.append(Path(folder, "{id}@{version}-".format(**event.manifest) + event.hash[7:15]))
                bundle.write_folder(written[-1], lending.exported(self._journal, control, holdings, seq))
            return written

    def sync(self, folder: StrPath) -> Ingested:
        """Leave the swarm tier in a shared folder, and take what other collectives left there into quarantine."""
        self.export(own := Path(folder, self._channel.control().name))
        found = Ingested()
        for other in sorted(path for path in Path(folder).glob("*") if path.is_dir() and path != own):
            for theirs in _folders_in(other, may_be_empty=True):
                try:
                    found.quarantined += self._ingest([theirs], f"folder:{other.name}", SWARM, "", None).quarantined
                except BadInput as error:
                    found.refused.append(str(error))
        return found

    def pull(self, grant: str) -> Ingested:
        """What a grant lets an agent have, into quarantine for its personal tier."""
        held, control = Grants(self._channel).in_force(grant), self._channel.control()
        if held.holder.startswith(lending.PEER):
            raise BadInput("That grant is a peer's. The bridge offers it the genomes by itself.")
        with self.held() as holdings:
            covered = lending.covered(control, holdings, held, time.time())
            files = (lending.exported(self._journal, control, holdings, seq) for seq in covered)
            arrivals = [quarantine.Arrival(each, f"grant:{grant}", PERSONAL, held.holder) for each in files]
            return Ingested([], quarantine.receive(self._journal, holdings, arrivals))

    @contextmanager
    def harness(self, agent: str, task: object, k: int = 2) -> Iterator[Harness]:
        """For an agent outside Ray. An exception counts as a failure, and a block with no `record` as nothing."""
        harness = Harness(self.query(task, k, agent=checked_name("agent's name", agent), principal=""))
        try:
            yield harness
        except Exception:
            harness.score = 0
            raise
        finally:
            if harness.genomes and harness.score is not None:
                used = ev.GenomesUsed(tuple(each.hash for each in harness.genomes), harness.score, f"harness {agent}")
                self._journal.write(self._channel.key, Write(None, [used]))

    def evolve(
        self,
        name: str | int,
        role: str,
        *,
        advice: str | None = None,
        proposer: str | None = None,
        by: str | None = None,
    ) -> evolution.Evolved:
        """Try other advice on the genome's cases, and keep it if it passes more. A role writes it unless you do."""
        holdings = Holdings(self._journal).catch_up(self._channel.control())  # its own, since this takes a while
        return evolution.evolve(self._channel, holdings, self.find(name), role, advice, proposer, operator_name(by))

    # Snapshots

    def snapshot(self, *, pinned: bool = False, by: str | None = None) -> int:
        return snapshots.mark(self._journal, operator_name(by), pinned)

    def snapshots(self) -> list[Snapshot]:
        return snapshots.snapshots_in(self._journal, time.time())

    def pin(self, snapshot: int, pinned: bool = True, *, by: str | None = None) -> None:
        snapshots.mark(self._journal, operator_name(by), pinned, self._snapshot(snapshot))

    def restore(self, snapshot: int, *, by: str | None = None) -> int:
        """Make the tiers hold what they did, but for what was forgotten or hostile. Returns how many changed."""
        then, who = (
            Holdings(self._journal).catch_up(self._channel.control(), self._snapshot(snapshot)),
            operator_name(by),
        )
        self.snapshot(by=by)
        with self.held() as now:
            wanted = {at: seq for at, seq in then.live.items() if then.stored[seq].hash not in now.hostile}
            back = [
                seq
                for at, seq in wanted.items()
                if at not in now.live or now.stored[now.live[at]].hash != then.stored[seq].hash
            ]
            gone = tuple(seq for at, seq in now.live.items() if at not in wanted)
            events: list[ev.Event] = [Placing.of(then, seq).event(who) for seq in back]
            write(self._journal, now, lambda: [*events, *[ev.GenomesRemoved(gone)] * bool(gone)], "restored", who)
            return len(back) + len(gone)

    @contextmanager
    def held(self) -> Iterator[Holdings]:
        with self._lock:
            yield self._holdings.catch_up(self._channel.control())

    def find(self, name: str | int) -> list[int]:
        """Its live entries, the widest tier first."""
        with self.held() as holdings:
            live = {seq: holdings.stored[seq] for at, seq in holdings.live.items() if at.tier in TIERS}
            names = {
                seq: (str(seq), e.hash, e.manifest["id"], "{id}@{version}".format(**e.manifest))
                for seq, e in live.items()
            }
            if not (found := [seq for seq in live if str(name) in names[seq]]):
                raise NotFound(
                    f"The drive has no genome {name!r}. {suggest(str(name), [n[2] for n in names.values()][-50:])}"
                )
            return sorted(found, key=lambda seq: (SWARM, DNA, PERSONAL).index(live[seq].tier))

    def _ingest(self, folders: Sequence[Path], source: str, tier: str, agent: str, by: str | None) -> Ingested:
        where, ours, foreign = self._where(tier, agent), list[Placing](), list[quarantine.Arrival]()
        with self.held() as holdings:
            for files in (bundle.read_folder(folder, MAX_BYTES) for folder in folders):
                is_sound = source == quarantine.FILE and not problems_of(files, holdings.hostile)
                if is_sound and signer_of(files) == self._channel.control().keys[ARBITER]:
                    ours.append(Placing(Genome.read(files), *where, source=source))
                else:
                    foreign.append(quarantine.Arrival(files, source, *where))
            stored = [each.id for each in self._placed(ours, "ingested", by)]
            return Ingested(stored, quarantine.receive(self._journal, holdings, foreign))

    def _placed(self, placings: Sequence[Placing], what: str, by: str | None) -> list[Entry]:
        secrets.learn(self._channel.control().secret_names())
        done = place(self._journal, self._holdings, placings, what, operator_name(by))
        return [self._entry(self._holdings.live[Place(each.tier, each.owner, each.genome.id)]) for each in done]

    def _where(self, tier: str, agent: str, may_be_retired: bool = False) -> tuple[str, str]:
        if tier not in TIERS:
            raise BadInput(f"{tier!r} is no tier. {suggest(str(tier), TIERS)}")
        if (tier == SWARM) == bool(agent):
            raise BadInput("The tiers personal and dna are an agent's, and the swarm is nobody's. Say so with `agent`.")
        if agent and not (may_be_retired and agent in self._channel.control().places):
            self._channel.control().place_of(agent)
        return tier, agent

    def _entry(self, seq: int, match: float = 0) -> Entry:
        event = self._holdings.stored[seq]
        standing, manifest = self._holdings.standing[event.hash], event.manifest
        rated = (standing.stars, standing.encounters, round(standing.rate, 3))
        return Entry(
            seq, manifest["id"], manifest["version"], event.tier, event.owner, *rated, event.hash, event.advice, match
        )

    def _snapshot(self, id: int) -> int:
        if all(each.id != id for each in self.snapshots()):
            raise NotFound(f"There is no snapshot {id!r}. `acc drive snapshots` lists them.")
        return id


def _folders_in(path: Path, may_be_empty: bool = False) -> list[Path]:
    if any((path / name).exists() for name in MANIFESTS):
        return [path]
    found = sorted({manifest.parent for name in MANIFESTS for manifest in path.rglob(name)})
    if not (found or may_be_empty):
        raise BadInput(f"{path} is no genome, and no folder with some: it has no {' or '.join(MANIFESTS)}.")
    return found
