"""The Ray cluster that holds a collective, as its lease names it. Needs no Ray."""

import socket
from typing import Literal

import msgspec

from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import CLUSTER, Lease, Leases

# private: ends with the process that started it. standing: started by `acc up`. shared: somebody else's.
Kind = Literal["private", "standing", "shared", "in-process"]


class Holder(msgspec.Struct, frozen=True):
    id: str
    kind: Kind
    address: str
    node: str = ""  # the one with the home
    host: str = ""
    pid: int = 0  # of the launcher

    def lease(self) -> Lease:
        return Lease.new(CLUSTER, self.id, self.pid, msgspec.json.encode(self).decode())

    @property
    def ours(self) -> bool:
        """Started by our launcher, and so on loopback."""
        return self.kind in ("private", "standing")

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def has_replaced(self, other: "Holder") -> bool:
        """A new cluster at another's own address shows that one to be gone. Each machine has its own loopback."""
        return bool(self.address) and self.address == other.address and (other.is_here or self.address[:4] != "127.")

    def __str__(self) -> str:
        if self.kind == "in-process":
            return f"process {self.pid} on {self.host}"
        return f"the {self.kind} Ray cluster at {self.address} on {self.host}"


def holder_of(journal: Journal) -> Holder | None:
    """A cluster that was killed counts as gone at once, without waiting for its lease to run out."""
    if (lease := Leases(journal).live().get(CLUSTER)) is None:
        return None
    holder = msgspec.json.decode(lease.note, type=Holder)
    return None if holder.address and holder.is_here and not listens(holder.address) else holder


def listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError):
        return False
    return True


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
