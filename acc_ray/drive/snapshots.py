"""A snapshot is a place in the journal, and copies nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.keys import ARBITER
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal

HOUR = 3600
EVERY = 6 * HOUR
_KEPT = ((24 * HOUR, 7), (7 * 24 * HOUR, 4))  # the newest of each of so many periods


@dataclass(frozen=True)
class Snapshot:
    id: int
    at: float
    by: str
    pinned: bool = False


def snapshots_in(journal: Journal, now: float) -> list[Snapshot]:
    found: dict[int, Snapshot] = {}
    for record in journal.reports(0, ["snapshot.marked"]):
        event = record.body
        assert isinstance(event, ev.SnapshotMarked)
        first = found.get(event.snapshot) or Snapshot(record.seq, record.at, event.by)
        found[first.id] = Snapshot(first.id, first.at, first.by, event.pinned)
    return retained([*found.values()], now)


def retained(oldest_first: Sequence[Snapshot], now: float) -> list[Snapshot]:
    """The pinned, six of the last day, and one of each of seven days and of four weeks."""
    kept = {each.id for each in oldest_first if each.pinned}
    kept.update([each.id for each in oldest_first if each.at > now - 24 * HOUR][-6:])
    for period, count in _KEPT:
        kept.update([*{each.at // period: each.id for each in oldest_first}.values()][-count:])
    return [each for each in oldest_first if each.id in kept]


def mark(journal: Journal, by: str, pinned: bool = False, snapshot: int = 0) -> int:
    """Takes a new one unless one is named, and returns its id."""
    receipt = journal.commit(journal.key(ARBITER), [Write(None, [ev.SnapshotMarked(by, pinned, snapshot)])])
    return snapshot or receipt.seq


def take_if_due(journal: Journal, control: Control, now: float) -> None:
    if changed_at := control.seqs.get("drive.changed"):
        last = max(snapshots_in(journal, now), key=lambda each: each.id, default=None)
        if (last is None or last.id < changed_at) and now > (last.at if last else journal.record(1).at) + EVERY:
            mark(journal, ARBITER)
