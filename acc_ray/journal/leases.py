"""Leases: which Ray cluster holds the collective, and which process is each agent now."""

import socket
import time

from msgspec import Struct
from msgspec.structs import astuple

from acc_ray.core.errors import Fenced
from acc_ray.journal.journal import Journal
from acc_ray.journal.schema import upsert

CLUSTER = "cluster"
LEASE_SECONDS = 15.0


class Lease(Struct, frozen=True):
    id: str  # CLUSTER, or an actor's name
    holder: str  # a cluster's id, or an incarnation
    host: str
    pid: int
    note: str  # how to reach the cluster, or an actor's node
    expires_at: float

    @classmethod
    def new(cls, name: str, holder: str, pid: int, note: str = "") -> "Lease":
        return cls(name, holder, socket.gethostname(), pid, note, time.time() + LEASE_SECONDS)


class Leases:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db

    def all(self) -> list[Lease]:
        return [Lease(*row) for row in self._db.query("SELECT * FROM leases")]

    def live(self) -> dict[str, Lease]:
        """Nobody can renew while the database is away, so for a moment after that none counts as run out."""
        leases = self.all()
        now = time.time() if time.monotonic() > self._db.lost_at + LEASE_SECONDS / 3 else 0
        return {lease.id: lease for lease in leases if lease.expires_at > now}

    def taken(self) -> set[str]:
        """Also those that have run out. Only an actor that stopped in good order has none."""
        return {row[0] for row in self._db.query("SELECT id FROM leases")}

    def left_behind(self) -> bool:
        """A stop releases the cluster's lease, and a crash does not."""
        return bool(self._db.query("SELECT 1 FROM leases WHERE id = ?", [CLUSTER]))

    def take_collective(self, lease: Lease) -> None:
        """Taking it from another cluster ends the leases of that cluster's actors, which fences them."""
        with self._db.transaction() as db:
            if not db.query("SELECT 1 FROM leases WHERE id = ? AND holder = ?", [CLUSTER, lease.holder]):
                db.query("DELETE FROM leases")
            db.insert(upsert("leases", Lease, ("expires_at",)), [astuple(lease)])

    def take(self, lease: Lease, cluster: str) -> None:
        """Succeed any earlier incarnation."""
        with self._db.transaction() as db:
            if not db.query("SELECT 1 FROM leases WHERE id = ? AND holder = ?", [CLUSTER, cluster]):
                raise Fenced("The collective was stopped, or another Ray cluster holds it now.")
            db.insert(upsert("leases", Lease), [astuple(lease)])

    def renew(self, holder: str, cluster: str) -> None:
        """Every actor renews the cluster's lease with its own, so it lasts while any of them lives."""
        with self._db.transaction() as db:
            if not db.query("SELECT 1 FROM leases WHERE holder = ?", [holder]):
                raise Fenced("A successor holds this lease.")
            sql = "UPDATE leases SET expires_at = ? WHERE holder IN (?, ?)"
            db.query(sql, [time.time() + LEASE_SECONDS, holder, cluster])

    def release(self, holder: str) -> None:
        with self._db.transaction() as db:
            db.query("DELETE FROM leases WHERE holder = ?", [holder])

    def release_all(self, cluster: str) -> None:
        with self._db.transaction() as db:
            db.query("DELETE FROM leases WHERE EXISTS (SELECT 1 FROM leases WHERE holder = ?)", [cluster])
