"""The driver that stays beside a Ray head, and brings a collective back whenever its cluster was lost."""

import logging
import threading
import time
from contextlib import closing

from msgspec.structs import replace

from acc_ray.client.launch import crew_on_ray, launch_in_turn
from acc_ray.client.setup import Setup
from acc_ray.config.project import Project
from acc_ray.core.errors import AccError, JournalError
from acc_ray.core.serving import served
from acc_ray.governance.wasm import Policy
from acc_ray.journal.home import Home
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Leases
from acc_ray.runtime.cluster import Cluster
from acc_ray.runtime.deployment import Deployment
from acc_ray.runtime.holder import holder_of

LOOK_EVERY, WORKERS_WITHIN = 3.0, 120.0
log = logging.getLogger("acc_ray")


def keep(ending: threading.Event) -> None:
    """It leaves alone a collective that was stopped or never started."""
    project = Project.load()
    home, address = project.home(None, None), project.settings.ray.address or "auto"
    cluster, is_owed, complaint = Cluster.join(address), False, ""
    log.warning("Keeping %s on %s.", project.name_in(home), cluster.holder)
    try:
        while not ending.is_set():
            if not cluster.connected:
                raise AccError(f"{cluster.holder} has gone. Start this again beside its successor.")
            try:
                if is_owed := _is_lost(home, cluster, is_owed):
                    _wait_for_workers(cluster, ending)
                    home.create()
                    with Journal.starting(home):
                        if _is_lost(home, cluster, complaint != ""):  # or a job has started it meanwhile
                            _restart(home, address)
                is_owed, complaint = False, ""
            except AccError as error:
                if not (is_owed or isinstance(error, JournalError)):
                    raise
                if complaint != (complaint := str(error)):
                    log.warning("%s This is tried again.", error)
            ending.wait(LOOK_EVERY)
    finally:
        cluster.leave()


def _is_lost(home: Home, cluster: Cluster, is_owed: bool) -> bool:
    """A start that fails leaves the collective as if it had been stopped, so the caller remembers that."""
    if not Journal.exists(home):
        return False
    with closing(Journal.open(home)) as journal:
        holder = holder_of(journal)
        return (
            holder.id != cluster.holder.id and cluster.holder.has_replaced(holder)
            if holder
            else is_owed or Leases(journal).left_behind()
        )


def _wait_for_workers(cluster: Cluster, ending: threading.Event) -> None:
    """Or every agent would land on a head that is meant to run none."""
    deadline = time.monotonic() + WORKERS_WITHIN
    while not cluster.has_cpus() and time.monotonic() < deadline and not ending.wait(LOOK_EVERY):
        pass


def _restart(home: Home, address: str) -> None:
    with closing(Journal.open(home)) as journal:
        control = journal.control()
    if control.settings:
        settings = replace(control.settings, policy=Policy.load(home.path / "cache").digest)
        models = served(model for name in control.roles for model in control.role(name).models)
        setup = Setup(control.name, home, Deployment([], {}, [], settings), {}, models)
        channel, _ = launch_in_turn(setup, crew_on_ray(setup, address, standing=False))
        crew = channel.crew
        channel.close()
        channel.journal.close()
        if crew:
            crew.leave(stopped=False)
        log.warning("%s had lost its cluster, and is up again.", control.name)
