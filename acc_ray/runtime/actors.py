"""The Ray shells. They decide nothing: each wraps a plain class, which it imports only in its own process."""

import asyncio
import ctypes
import gc
import logging
import os
import re
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from acc_ray.core.control import Pattern
from acc_ray.core.errors import AccError, ModelUnavailable
from acc_ray.core.memories import Findings, Query
from acc_ray.core.models import Model
from acc_ray.core.peers import BRIDGE
from acc_ray.core.prompts import Backend, OnText, Prompt, Reply
from acc_ray.core.values import JsonObject
from acc_ray.governance.rogue import Reading
from acc_ray.journal.journal import Journal
from acc_ray.journal.leases import Lease
from acc_ray.runtime.arbiter import Arbiter
from acc_ray.runtime.cluster import call_by_name
from acc_ray.runtime.deployment import Deployment
from acc_ray.runtime.logs import log_to_home
from acc_ray.runtime.observer import Observer, RoleMetrics
from acc_ray.runtime.presence import Presence, Site, end_if_frozen
from acc_ray.runtime.roster import Member, model_member

START_TIMEOUT, PEER_TIMEOUT, LOOK_TIMEOUT = 180.0, 3.0, 5.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OURS = re.compile(r"arbiter|observer|memory|bridge|model\.\w+|.+-\d+")


class _Shell:
    async def __init__(self, site: Site, namespace: str, member: Member) -> None:  # type: ignore[misc]
        self._site = site = replace(site, home=site.home.here(), here=ray.get_runtime_context().get_node_id())
        log_to_home(site.home, member.name)
        self._inner = self._open(RayHost(site, namespace), member)
        gc.freeze()  # the imports are most of the heap, and full collections need not walk them
        gc.set_threshold(50_000)
        sys.setswitchinterval(0.001)  # the journal's thread waits for the GIL while it holds the write lock

    def _open(self, host: "RayHost", member: Member) -> Any:
        """The plain class."""

    async def site(self) -> Site:
        return self._site

    async def stop(self, drain: float) -> None:
        await self._inner.stop(drain)


class ArbiterActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Arbiter:
        return Arbiter(self._site, host, _exit)

    async def deploy(self, deployment: Deployment) -> None:
        await self._inner.deploy(deployment)

    async def adopt(self, patterns: list[Pattern]) -> None:
        self._inner.adopt(patterns)

    async def amend(self, task_id: str, tool: str, args: JsonObject) -> str:
        return str(await self._inner.amend(task_id, tool, args))

    async def drifted(self, scores: dict[str, Reading]) -> None:
        self._inner.drifted(scores)

    async def rest(self, agent_id: str) -> None:
        self._inner.rest(agent_id)


class ObserverActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Observer:
        return Observer(self._site, _exit)

    async def metrics(self) -> list[RoleMetrics]:
        return list(self._inner.metrics())


class AgentActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Any:
        from acc_ray.models.backends import open_backend
        from acc_ray.runtime.agent import Agent
        from acc_ray.runtime.desk import Outfit
        from acc_ray.tools.code import load

        loader = partial(load, Journal.open(self._site.home).artifact)
        outfit = Outfit(loader, partial(open_backend, partial(_on_cluster, host)), host.call, owns_environment=True)
        return Agent(self._site, member.name, outfit, _exit)

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        return bytes(await self._inner.exchange(client, submissions))


class ModelActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Any:
        from acc_ray.models.embedded.generate import Embedded

        assert member.model
        self._presence = Presence(self._site, member.name, _exit)
        return Embedded(member.model)

    async def reply(self, prompt: Prompt, stream: bool) -> AsyncIterator[str | Reply]:
        async with aclosing(self._inner.stream(prompt, stream)) as items:
            async for item in items:
                yield item

    async def stop(self, drain: float) -> None:
        await self._presence.stop()


class MemoryActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Any:
        from acc_ray.runtime.librarian import Librarian

        os.umask(0o077)  # for the store's files
        os.environ.setdefault("LANCEDB_LOG", "error")  # else hundreds of warnings whenever it tidies its index
        with suppress(AttributeError):  # left to itself, glibc keeps up to 64 MB for each of Lance's threads
            for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
                ctypes.CDLL(None).mallopt(threshold, 2**20)
        return Librarian(self._site, host.call, _exit)

    async def consult(self, queries: list[Query]) -> list[Findings]:
        return list(await self._inner.consult(queries))

    async def settle(self) -> None:
        await self._inner.settle()

    async def learn(self, role: str) -> None:
        await self._inner.learn(role)


class BridgeActor(_Shell):
    def _open(self, host: "RayHost", member: Member) -> Any:
        from acc_ray.runtime.bridge import Bridge

        self._peers: Callable[[str], RayHost] = cache(partial(RayHost, self._site))
        return Bridge(self._site, host.call, self._call_peer, _exit)

    async def exchange(self, client: str, submissions: bytes) -> bytes:
        return bytes(await self._inner.exchange(client, submissions))

    async def receive(self, envelope: bytes) -> None:
        self._inner.receive(envelope)

    async def _call_peer(self, name: str, envelope: bytes) -> None:
        try:
            async with asyncio.timeout(PEER_TIMEOUT):
                await self._peers(name).call(BRIDGE, "receive", envelope)
        except (TimeoutError, ConnectionError, AccError):
            raise ConnectionError(f"{name} does not answer on this Ray cluster") from None


_SHELLS = {
    "bridge": BridgeActor,
    "memory": MemoryActor,
    "arbiter": ArbiterActor,
    "observer": ObserverActor,
    "agent": AgentActor,
    "model": ModelActor,
}


class RayHost:
    """Named, detached actors in one namespace."""

    def __init__(self, site: Site, namespace: str) -> None:
        self._site, self.namespace = site, namespace
        self._handles: dict[str, Any] = {}

    async def ensure(self, member: Member, wait: bool = True) -> None:
        deadline = asyncio.get_running_loop().time() + START_TIMEOUT
        while True:
            actor = self._create(member)
            if not wait:
                return
            try:
                async with asyncio.timeout_at(deadline):
                    site = await actor.site.remote()
            except TimeoutError:
                raise AccError(f"{member.name} did not start in {START_TIMEOUT:g} s. {self._see_log(member)}") from None
            except RayActorError as error:
                if error.actor_init_failed or asyncio.get_running_loop().time() > deadline:
                    cause = str(error).strip().splitlines()[-1]
                    raise AccError(f"{member.name} could not start: {cause} {self._see_log(member)}") from None
                await asyncio.sleep(0.2)  # it is restarting, or its name is not yet free
                continue
            except RayError as error:
                raise AccError(f"Ray cannot start {member.name}: {str(error).strip().splitlines()[-1]}") from None
            if not self._site.is_of(site):
                raise AccError(
                    f"This Ray cluster already runs a collective {self.namespace!r}, whose home is {site.home.path}. "
                    "Use that home, or another name."
                )
            return

    async def dismiss(self, name: str, drain: float) -> None:
        self._handles.pop(name, None)
        with suppress(ConnectionError, TimeoutError, AccError):
            async with asyncio.timeout(drain + 15):
                await self.call(name, "stop", drain)
        self.kill(name)

    async def end_if_frozen(self, lease: Lease) -> bool:
        """Only its own node can tell a frozen process from a busy one, and Ray's kill needs the process to answer."""
        if lease.note == ray.get_runtime_context().get_node_id():
            return end_if_frozen(lease.holder)
        there = NodeAffinitySchedulingStrategy(lease.note, soft=False)
        with suppress(RayError, TimeoutError):
            async with asyncio.timeout(LOOK_TIMEOUT):
                return bool(
                    await ray.remote(end_if_frozen).options(num_cpus=0, scheduling_strategy=there).remote(lease.holder)
                )
        return False

    def kill_all(self) -> None:
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if actor["namespace"] == self.namespace and _OURS.fullmatch(actor["name"]):
                self.kill(actor["name"])

    def kill(self, name: str) -> None:
        with suppress(ValueError):
            ray.kill(ray.get_actor(name, self.namespace))
        self._handles.pop(name, None)

    async def call(self, name: str, method: str, *arguments: object) -> Any:
        """Raises ConnectionError if the actor cannot be reached, and else whatever it raised."""
        try:
            return await getattr(self.handle(name), method).remote(*arguments)
        except RayError as error:
            raise self.failure(name, error) from None

    def knows(self, name: str) -> bool:
        return name in self._handles

    def handle(self, name: str) -> Any:
        if name not in self._handles:
            try:
                self._handles[name] = ray.get_actor(name, self.namespace)
            except ValueError:
                raise ConnectionError(f"{name} is not running") from None
        return self._handles[name]

    def failure(self, name: str, error: RayError) -> BaseException:
        if isinstance(cause := getattr(error, "cause", None), AccError):
            return cause
        self._handles.pop(name, None)
        return ConnectionError(f"{name} did not answer: {str(error).strip().splitlines()[-1]}")

    def _create(self, member: Member) -> Any:
        shell: Any = ray.remote(_SHELLS[member.kind])
        resources = dict(member.resources)
        return shell.options(
            name=member.name,
            namespace=self.namespace,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            max_concurrency=100_000,  # work is bounded by the agent, so that a stop always gets through
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", None),
            resources=resources,
            memory=1,  # Ray puts an actor that asks for nothing on a node at random, whatever it prefers
            enable_task_events=False,
            scheduling_strategy=self._placement(member),
        ).remote(self._site, self.namespace, member)

    def _placement(self, member: Member) -> Any:
        """With a database, agents spread, and the rest stay near their caches for as long as that node lives."""
        is_free, node = self._site.home.database is not None and not member.has_files, self._site.node
        if is_free and member.resources:
            return "SPREAD"
        return NodeAffinitySchedulingStrategy(
            _node_for(member.name) if is_free and member.kind == "agent" else node, is_free
        )

    def _see_log(self, member: Member) -> str:
        return f"See {self._site.home.log(member.name)}{' on its node' if self._site.home.database else ''}."


def _node_for(agent_id: str) -> str:
    """A role's agents take the nodes in turn, so that the loss of one leaves siblings.

    They keep off a head with no CPUs, and off GPU nodes, which they would keep from scaling down.
    """
    alive = sorted((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"])
    nodes = [id for id, has in alive if has.get("CPU") and not has.get("GPU")] or [id for id, _ in alive]
    role, _, number = agent_id.rpartition("-")
    return str(nodes[(zlib.crc32(role.encode()) + int(number)) % len(nodes)])


def _on_cluster(host: RayHost, model: Model) -> Backend:
    if model.backend == "embedded":
        return RemoteModel(host, model)
    from acc_ray.models.served import Served

    return Served(model, partial(call_by_name, "acc_ray.runtime.serve:route_of", host.namespace))


class RemoteModel:
    """The embedded model, in its own actor."""

    def __init__(self, host: RayHost, model: Model) -> None:
        self._host, self._name = host, model_member(model).name

    async def reply(self, prompt: Prompt, on_text: OnText | None = None) -> Reply:
        try:
            items = self._host.handle(self._name).reply.remote(prompt, on_text is not None)
            try:
                async for ref in items:
                    if isinstance(item := await ref, Reply):
                        return item
                    if on_text:
                        on_text(item)
            except asyncio.CancelledError:
                ray.cancel(items)
                raise
            except RayError as error:
                raise self._host.failure(self._name, error) from None
            raise ConnectionError("its reply broke off")
        except ConnectionError as error:
            raise ModelUnavailable(f"The embedded model is not available: {error}", retry_after=5) from None

    async def close(self) -> None:
        pass


def _exit() -> None:
    logging.getLogger(__name__).error("This actor lost its lease, and ends.")
    os._exit(1)
