"""The arbiter: holds the collective's key, signs roles, and keeps the running actors true to the journal."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from acc_ray.core import events as ev
from acc_ray.core.control import Control, Pattern
from acc_ray.core.errors import AccError, BadInput, Refused
from acc_ray.core.keys import ARBITER
from acc_ray.core.roles import PinnedRole
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.journal.commit import Write
from acc_ray.journal.leases import CLUSTER, Leases
from acc_ray.journal.seals import Seal
from acc_ray.memory.forgetting import retire
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.roster import Member, members_of

RECONCILE_EVERY = 5.0
PATIENCE = 30.0  # with an actor that has no lease: Ray may be restarting it
DRAIN = 30.0
RETENTION_EVERY = 600.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    roles: list[JsonObject]  # pinned
    import_roots: tuple[str, ...]
    artifacts: list[bytes]
    settings: ev.Configured


class Host(Protocol):
    """Whatever runs the actors."""

    async def ensure(self, member: Member, wait: bool = True) -> None: ...

    async def dismiss(self, name: str, drain: float) -> None: ...


class Arbiter:
    def __init__(self, site: Site, host: Host, on_fenced: Callable[[], None]) -> None:
        self._presence = Presence(site, ARBITER, on_fenced)
        self._journal, self._key, self._host = self._presence.journal, site.home.key(ARBITER), host
        self._turn = asyncio.Lock()
        self._missing_since: dict[str, float] = {}
        self._must_purge = False
        self._retention_due = time.monotonic() + RETENTION_EVERY
        self._loop = asyncio.create_task(self._reconcile())

    async def deploy(self, deployment: Deployment) -> None:
        """Sign what changed, and return once every actor answers."""
        async with self._turn:
            before = self._journal.control()
            roles = [PinnedRole(**definition) for definition in deployment.roles]
            if writes := self._changes(before, deployment, roles):
                self._journal.commit(self._key, writes)
            stale = [id for role in roles if self._needs_new_process(before, role) for id in role.agent_ids]
            wanted = members_of(self._journal.control())
            await self._dismiss({*stale, *(self._running() - wanted.keys())}, DRAIN)
            await asyncio.gather(*map(self._host.ensure, wanted.values()))
            await asyncio.to_thread(self._retire_old_tasks)
            self._seal()

    def adopt(self, patterns: list[Pattern]) -> None:
        """Sign what the memory has learned: a note whose episodes people reviewed, a reflex that its role asks for."""
        while True:
            control = self._journal.control()
            sound = [control.sign_pattern(self._key, each) for each in patterns if self._is_sound(control, each)]
            with suppress(Refused):  # something may have been forgotten in between
                return self._journal.write(self._key, Write(None, sound, control=control.version))

    async def stop(self, drain: float) -> None:
        async with self._turn:
            self._loop.cancel()
            members = members_of(self._journal.control())
            agents = {name for name, member in members.items() if member.kind == "agent"}
            await self._dismiss(agents, drain)  # first, since they may need the model to finish
            await self._dismiss({*members, *self._running()} - agents, 0)
            self._seal()
            await self._presence.stop()

    def _is_sound(self, control: Control, pattern: Pattern) -> bool:
        role = control.role(pattern.role)
        if isinstance(pattern, ev.ReflexSigned):
            reaches_target = pattern.agreement >= role.reflex_target > 0 and pattern.behaviour == role.behaviour
            return pattern.threshold is None or reaches_target
        cited = self._journal.tasks(pattern.cites)
        scopes = {(task.request.role, task.request.principal) for task in cited if task.feedback}
        return sum(task.feedback is not None for task in cited) == len(pattern.cites) and scopes == {
            (pattern.role, pattern.principal)
        }

    def _retire_old_tasks(self) -> None:
        control = self._journal.control()
        try:
            for role in map(control.role, control.roles):
                if role.retention_days:
                    self._must_purge |= retire(self._journal, self._key, role.name, role.retention_days)
            if self._must_purge:
                self._journal.db.purge(rewrite=False)
                self._must_purge = False
        except AccError as error:
            log.warning("Retention will be tried again: %s", error)

    def _changes(self, control: Control, deployment: Deployment, roles: list[PinnedRole]) -> list[Write]:
        events: list[ev.Event] = [deployment.settings] if deployment.settings != control.settings else []
        changed = {}
        for role, definition in zip(roles, deployment.roles, strict=True):
            roots, signed = deployment.import_roots if role.code else (), control.roles.get(role.name)
            if not signed or digest_of([signed.definition, signed.import_roots]) != digest_of([definition, roots]):
                events.append(control.sign_role(self._key, definition, roots))
                changed[role.name] = role
        names = [*roles, *(control.role(name) for name in control.roles if name not in changed)]
        for agent_id in dict.fromkeys(id for role in names for id in role.agent_ids):
            public_key = self._journal.home.key(agent_id, create=True).public
            if control.keys.get(agent_id) != public_key:
                events.append(ev.KeyRegistered(agent_id, public_key))
        return [Write(None, events, artifacts=deployment.artifacts), *self._voided(changed)] if events else []

    def _voided(self, changed: dict[str, PinnedRole]) -> list[Write]:
        """An approval was asked for certain code. Once that has changed, the task asks afresh."""
        writes = []
        for decision in self._journal.open_decisions() if changed else ():
            role = changed.get(self._journal.task_rows([decision.task])[0].role)
            asked = self._journal.record(decision.seq).body
            assert isinstance(asked, ev.DecisionRequested)
            if role and asked.type == "approval" and asked.pin:
                tool = role.tool_named.get(asked.tool)
                if tool is None or tool.digest != asked.pin:
                    voided = ev.DecisionAnswered(asked.id, "voided", ARBITER, f"{asked.tool} has changed.")
                    writes.append(Write(decision.task, [voided]))
        return writes

    @staticmethod
    def _needs_new_process(before: Control, role: PinnedRole) -> bool:
        """Python cannot take back an import."""
        old = before.role(role.name).code if role.name in before.roles else role.code
        return any(code.path and code not in old for code in role.code)

    def _running(self) -> set[str]:
        return Leases(self._journal).live().keys() - {CLUSTER, ARBITER}

    async def _dismiss(self, names: set[str], drain: float) -> None:
        await asyncio.gather(*(self._host.dismiss(name, drain) for name in names))

    async def _reconcile(self) -> None:
        while True:
            await asyncio.sleep(RECONCILE_EVERY)
            try:
                async with self._turn:
                    self._seal()
                    await self._replace_missing()
                if time.monotonic() > self._retention_due:
                    self._retention_due = time.monotonic() + RETENTION_EVERY
                    await asyncio.to_thread(self._retire_old_tasks)
            except Exception:
                log.exception("A pass of the reconcile loop failed")

    async def _replace_missing(self) -> None:
        wanted, now = members_of(self._journal.control()), time.monotonic()
        missing = wanted.keys() - self._running()
        self._missing_since = {name: self._missing_since.get(name, now) for name in missing}
        hung = {name for name, since in self._missing_since.items() if now - since > PATIENCE}
        await self._dismiss(hung, 0)
        for name in hung:
            del self._missing_since[name]
        await asyncio.gather(*(self._host.ensure(wanted[name], wait=False) for name in missing))

    def _seal(self) -> None:
        path = self._journal.home.seal
        if path.exists():
            try:
                old = Seal.read(path)
                problem = old.problem(self._journal, self._journal.control().uuid, self._key.public)
            except BadInput as error:
                problem = str(error)
            if problem:  # a new seal would cover up the damage
                log.error("The journal contradicts its seal, which is kept as evidence: %s", problem)
                return
            if old.seq == self._journal.head().seq:
                return
        Seal.of_head(self._journal, self._key).write(path)
