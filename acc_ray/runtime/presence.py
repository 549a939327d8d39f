"""An incarnation: one process's turn at being an actor, under a lease that it renews off the event loop."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from acc_ray.core.errors import Fenced, JournalError
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import LEASE_SECONDS, Lease, Leases

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """Where a collective runs."""

    home: Home
    cluster: str
    node: str = ""  # where it was started
    uuid: str = ""
    environment: str = ""  # the digest of the runtime environment that its actors have from Ray

    here: str = ""  # the node of this actor

    def is_of(self, other: "Site") -> bool:
        """A copy of a home is another collective, though it has the same UUID."""
        return self.uuid == other.uuid and bool(self.home.database or self.home == other.home)


class Presence:
    """An actor's journal and lease, which it gives up when it stops."""

    def __init__(self, site: Site, name: str, on_fenced: Callable[[], None]) -> None:
        self.journal = Journal.open(site.home)
        self.incarnation = f"{name}/{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(3)}"
        self._leases, self._cluster, self._on_fenced = Leases(self.journal), site.cluster, on_fenced
        self._leases.take(Lease.new(name, self.incarnation, os.getpid(), site.here), site.cluster)
        self.journal.db.waits_out_outages = False
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    async def stop(self, drain: float = 0) -> None:
        self._stopped.set()
        self._leases.release(self.incarnation)
        self.journal.close()

    def _beat(self) -> None:
        pause = LEASE_SECONDS / 5
        while not self._stopped.wait(pause):
            try:
                self._leases.renew(self.incarnation, self._cluster)
                pause = LEASE_SECONDS / 5
            except JournalError as error:
                log.warning("The lease was not renewed: %s", error)
                pause = 1
            except Fenced:
                if not self._stopped.is_set():
                    self._on_fenced()
                return


def is_dead(incarnation: str) -> bool:
    """True only when it is certain, since a live process may yet finish what it began."""
    _, host, pid, _ = incarnation.split("/")
    try:
        return host == socket.gethostname() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end_if_frozen(incarnation: str) -> bool:
    _, host, pid, _ = incarnation.split("/")
    with suppress(psutil.Error):
        process = psutil.Process(int(pid))
        is_actor = host == socket.gethostname() and process.name().startswith("ray::")  # a number can be used again
        if is_actor and process.status() == psutil.STATUS_STOPPED:
            process.kill()
            return True
    return False
