"""A collective whose actors are plain objects on the client's loop."""

import asyncio
import inspect
import os
import secrets
import socket
import tempfile
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from shutil import rmtree
from typing import Any

from acc_ray.client.collective import Collective
from acc_ray.client.launch import launch
from acc_ray.client.setup import Wishes, listed, make_setup, signed_roles
from acc_ray.config.catalogs import catalogs_in
from acc_ray.config.project import CONFIG_NAME, Project, StrPath
from acc_ray.config.settings import Observability, Settings
from acc_ray.config.telemetry import telemetry_of
from acc_ray.core.catalogs import Supply
from acc_ray.core.errors import CodeUnavailable
from acc_ray.core.keys import ARBITER
from acc_ray.core.memories import Index
from acc_ray.core.models import Model, chain_of
from acc_ray.core.peers import BRIDGE, Nats
from acc_ray.core.prompts import Backend
from acc_ray.core.roles import Code, Role
from acc_ray.journal.home import Home
from acc_ray.journal.leases import Lease
from acc_ray.models.backends import OpenBackend, embedded_here, open_backend
from acc_ray.runtime.agent import Agent
from acc_ray.runtime.arbiter import Arbiter
from acc_ray.runtime.desk import Outfit
from acc_ray.runtime.holder import Holder
from acc_ray.runtime.observer import Observer
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.roster import Member
from acc_ray.tools.code import fingerprint

_SCRIPTED = Model("openai_compat", model="scripted", base_url="http://scripted.invalid", max_retries=0)


_BRIDGES: dict[str, tuple[dict[str, Any], asyncio.AbstractEventLoop]] = {}  # this process is their cluster


class LocalCollective(Collective):
    def crash(self) -> None:
        """Stop every agent dead, with no chance to write, and start its successor."""
        crew = self._crew()
        assert isinstance(crew, _LocalCrew)
        self._channel.loop.block(crew.crash())


def start(
    roles: Sequence[Role | str],
    model: Backend | Model | list[Model],
    *,
    name: str = "test",
    home: StrPath | None = None,
    journal: str | None = None,
    headless: bool = False,
    index: Index | None = None,
    rebuild_index: bool = False,
    nats: Nats | None = None,
    bridge_enabled: bool | None = None,
    catalogs: StrPath | None = None,
) -> LocalCollective:
    """Tools are called as they are, not copied, so a test sees what they change. No project file is read."""
    place, code = Home.at(Path(home or tempfile.mkdtemp(prefix="acc-test-")).resolve()), _LiveCode()
    declared = model if isinstance(model, Model | list) else _SCRIPTED
    opener: OpenBackend = partial(open_backend, embedded_here) if isinstance(model, Model | list) else lambda _: model
    empty = Project(place.path / CONFIG_NAME, Settings())  # for the shipped roles
    place = empty.home(name, place.path, journal)
    given = [empty.role(role) if isinstance(role, str) else role for role in listed(roles)]
    given += empty.named_by([role for role in given if isinstance(role, Role)], signed_roles(place))
    setup = make_setup(
        name,
        place,
        given,
        declared,
        code,
        Wishes(
            headless,
            index,
            rebuild_index,
            empty.nats(nats),
            bridge_enabled,
            telemetry_of(Observability(metrics_address=os.environ.get("ACC_METRICS_ADDRESS"))),
            supply=Supply(str(Path.cwd()), models=chain_of(declared), catalogs=[*catalogs_in(Path(catalogs))])
            if catalogs
            else None,
        ),
        project=None,
    )
    channel, created = launch(setup, lambda holder, uuid: _LocalCrew(name, place, code, opener))
    if home is None:
        weakref.finalize(channel, rmtree, place.path, ignore_errors=True)
    return LocalCollective(channel, created)


class _LiveCode:
    def __init__(self) -> None:
        self.artifacts: list[bytes] = []
        self._things: dict[Code, Any] = {}

    def save(self, thing: Any) -> Code:
        code = Code(fingerprint(thing), path=f"live:{len(self._things)}")
        self._things[code] = thing
        return code

    def load(self, code: Code, roots: Sequence[str]) -> Any:
        if code not in self._things:
            raise CodeUnavailable("this start was not given the role")
        return self._things[code]


class _LocalCrew:
    """Both the client's way to the actors and the arbiter's host for them."""

    def __init__(self, name: str, home: Home, code: _LiveCode, opener: OpenBackend) -> None:
        self._name = name
        self.holder = Holder(secrets.token_hex(8), "in-process", "", "", socket.gethostname(), os.getpid())
        self._site, self._outfit = Site(home, self.holder.id), Outfit(code.load, opener, self.call, False)
        self._actors: dict[str, Any] = {}

    async def call(self, name: str, method: str, *arguments: object) -> Any:
        if name not in self._actors:
            raise ConnectionError(f"{name} is not running")
        answer = getattr(self._actors[name], method)(*arguments)
        return await answer if inspect.isawaitable(answer) else answer

    async def command(self, method: str, *arguments: object) -> None:
        await self.ensure(Member(ARBITER, "arbiter"))
        await self.call(ARBITER, method, *arguments)

    async def stop(self, drain: float) -> None:
        await self.command("stop", drain)

    def leave(self, stopped: bool) -> None:
        pass

    async def ensure(self, member: Member, wait: bool = True) -> None:
        if member.name not in self._actors:
            self._actors[member.name] = self._open(member)

    async def dismiss(self, name: str, drain: float) -> None:
        if actor := self._actors.pop(name, None):
            await actor.stop(drain)

    async def end_if_frozen(self, lease: Lease) -> bool:
        return False

    async def crash(self) -> None:
        agents = {name: self._actors.pop(name) for name, actor in [*self._actors.items()] if isinstance(actor, Agent)}
        await asyncio.gather(*(agent.halt() for agent in agents.values()))
        for name in agents:
            await self.ensure(Member(name, "agent"))

    def _open(self, member: Member) -> object:
        def on_fenced() -> None:
            """Its writes fail from here on, and there is no process to end."""

        match member.kind:
            case "arbiter":
                return Arbiter(self._site, self, on_fenced)
            case "observer":
                return Observer(self._site, on_fenced)
            case "memory":
                from acc_ray.runtime.librarian import Librarian

                return Librarian(self._site, self.call, on_fenced)
            case "bridge":
                from acc_ray.runtime.bridge import Bridge

                _BRIDGES[self._name] = self._actors, asyncio.get_running_loop()
                return Bridge(self._site, self.call, _call_peer, on_fenced)
            case "agent":
                return Agent(self._site, member.name, self._outfit, on_fenced)
        return Presence(self._site, member.name, on_fenced)  # each agent loads the embedded model for itself


async def _call_peer(name: str, envelope: bytes) -> None:
    actors, loop = _BRIDGES.get(name, ({}, None))
    if loop is None or BRIDGE not in actors:
        raise ConnectionError(f"{name} does not run in this process")
    loop.call_soon_threadsafe(lambda: BRIDGE in actors and actors[BRIDGE].receive(envelope))
