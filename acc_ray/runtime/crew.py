"""A client's way to a collective's actors."""

import asyncio
import os
import signal
import time
from contextlib import suppress
from typing import Any, Protocol

from acc_ray.core.errors import AccError, JournalError
from acc_ray.core.keys import ARBITER
from acc_ray.journal.home import Home
from acc_ray.runtime.cluster import Cluster
from acc_ray.runtime.holder import Holder, listens
from acc_ray.runtime.presence import Site
from acc_ray.runtime.roster import Member
from acc_ray.runtime.staff import DRAIN


class Crew(Protocol):
    holder: Holder

    async def call(self, name: str, method: str, *arguments: object) -> Any:
        """Raises ConnectionError if that actor cannot be reached."""

    async def command(self, method: str, *arguments: object) -> None:
        """Have the arbiter do something, starting it if need be."""

    async def stop(self, drain: float) -> None: ...

    def leave(self, stopped: bool) -> None: ...


class RayCrew:
    def __init__(self, cluster: Cluster, holder: Holder, home: Home, uuid: str, namespace: str) -> None:
        from acc_ray.runtime.actors import RayHost

        self._cluster, self.holder = cluster, holder
        self._site = Site(home.portable(), holder.id, holder.node, uuid, cluster.environment)
        self._host = RayHost(self._site, namespace)

    async def call(self, name: str, method: str, *arguments: object) -> Any:
        # Looking an actor up in a cluster that has gone blocks for a minute.
        if not self._cluster.connected or not (self._host.knows(name) or listens(self._cluster.door)):
            raise ConnectionError(f"{self.holder} has gone")
        return await self._host.call(name, method, *arguments)

    async def command(self, method: str, *arguments: object) -> None:
        has_cleared = False
        for attempts_left in reversed(range(5)):
            await self._host.ensure(Member(ARBITER, "arbiter"))
            try:
                if method == "deploy" and self._outdates(await self.call(ARBITER, "site")):
                    await self.stop(DRAIN)
                    await self._host.ensure(Member(ARBITER, "arbiter"))
                await self.call(ARBITER, method, *arguments)
                return
            except JournalError:  # though this process can reach it: the actors may have a password that is outdated
                if not self._site.home.database or has_cleared or not attempts_left:
                    raise
                self._host.kill_all()
                has_cleared = True
            except ConnectionError as error:  # its commands can be given twice
                if not attempts_left:
                    raise AccError(f"The collective cannot {method}: {error}") from None
                await asyncio.sleep(0.5)

    async def stop(self, drain: float) -> None:
        if self._cluster.connected and listens(self._cluster.door):
            await self.command("stop", drain)
            self._host.kill(ARBITER)

    def leave(self, stopped: bool) -> None:
        self._cluster.leave(for_all=(ends := stopped and self.holder.kind == "standing"))
        if ends and listens(self.holder.address):
            with suppress(ProcessLookupError):
                os.kill(self.holder.pid, signal.SIGTERM)
            deadline = time.monotonic() + 10
            while listens(self.holder.address) and time.monotonic() < deadline:
                time.sleep(0.05)

    def _outdates(self, running: Site) -> bool:
        """Actors inherit their packages and variables from the arbiter, which has them from the job that started it."""
        return self._site.environment not in ("", running.environment) or running.node not in self._cluster.nodes()


def home_on_cluster(namespace: str) -> Home | None:
    """Ask a running arbiter where its collective lives."""
    import ray

    try:
        site: Site = ray.get(ray.get_actor(ARBITER, namespace).site.remote(), timeout=30)
    except (ValueError, ray.exceptions.RayError):
        return None
    return site.home.here()
