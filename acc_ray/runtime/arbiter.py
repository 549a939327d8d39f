"""The arbiter: holds the collective's key, signs roles, and keeps the running actors true to the journal."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control, Pattern, declared_digest
from acc_ray.core.decisions import asked_digest, is_approved
from acc_ray.core.errors import AccError, JournalDamaged, Refused, ToolError
from acc_ray.core.keys import ARBITER
from acc_ray.core.peers import BRIDGE
from acc_ray.core.proposals import amended
from acc_ray.core.roles import SPAWN, PinnedRole, bundle_in
from acc_ray.core.values import JsonObject, digest_of
from acc_ray.journal.commit import Write
from acc_ray.journal.seals import SEAL, Seal
from acc_ray.memory.forgetting import retire
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.staff import DRAIN, Host, Staff

POLL = 0.05
SEAL_EVERY = 5.0
RETENTION_EVERY = 600.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    roles: list[JsonObject]  # pinned
    import_roots: dict[str, tuple[str, ...]]  # of each role that has code
    artifacts: list[bytes]
    settings: ev.Configured


class Arbiter:
    def __init__(self, site: Site, host: Host, on_fenced: Callable[[], None]) -> None:
        self._presence = Presence(site, ARBITER, on_fenced)
        self._journal, self._key, self._host = self._presence.journal, self._presence.journal.vault.key(ARBITER), host
        self._turn = asyncio.Lock()
        self._staff = Staff(self._journal, host)
        self._must_purge = False
        self._retention_due = time.monotonic() + RETENTION_EVERY
        self._loop = asyncio.create_task(self._reconcile())

    async def deploy(self, deployment: Deployment) -> None:
        """Sign what changed, and return once every actor answers."""
        async with self._turn:
            before = self._journal.control()
            roles = [PinnedRole(**definition) for definition in deployment.roles]
            stale = {id for role in roles if _needs_new_process(before, deployment, role) for id in role.agent_ids}
            stale |= {BRIDGE} if before.settings and before.settings.nats != deployment.settings.nats else set()
            await self._staff.dismiss(stale, DRAIN)  # first, so that they finish on the code that they have
            if writes := self._changes(self._journal.control(), deployment, roles):
                self._journal.commit(self._key, writes)
            await self._staff.start()
            await asyncio.to_thread(self._retire_old_tasks)
            self._seal()

    def adopt(self, patterns: list[Pattern]) -> None:
        """Sign what the memory has learned: a note whose episodes were reviewed, a reflex that its role asks for."""
        while True:
            control = self._journal.control()
            sound = [control.sign_pattern(self._key, each) for each in patterns if self._is_sound(control, each)]
            with suppress(Refused):  # something may have been forgotten in between
                return self._journal.write(self._key, Write(None, sound, control=control.version))

    def amend(self, task_id: str, tool: str, args: JsonObject) -> str:
        """Carry out a proposal, once, and only if the operator signed an approval of exactly this one."""
        task, control = self._journal.task(task_id), self._journal.control()
        running = (state.call for state in task.calls() if state.status == "intended")
        questions = [task.questions.get(call.id) for call in running if (call.tool, call.args) == (tool, args)]
        approved = [
            q.asked.id for q in questions if q and is_approved(control, asked_digest(task_id, q.asked), q.answered)
        ]
        if not approved:
            raise ToolError("no person has approved this proposal.")
        done = {getattr(record.body, "decision", "") for record in self._journal.records(kinds=["role.signed"])}
        for decision in [decision for decision in approved if decision not in done][:1]:
            old, role = control.roles[args["role"]], amended(control.role(args["role"]), tool, args)
            signed = control.sign_role(self._key, role.model_dump(mode="json"), old.import_roots)
            signed = replace(signed, decision=decision, declared=declared_digest(old))
            self._journal.write(self._key, Write(None, [signed, *self._new_keys(control, [role])]))
            self._staff.summon(role.agent_ids[-1:] if tool == SPAWN else [])
        return f"Approved and done: {args['role']} has {'one more agent' if tool == SPAWN else 'changed'}."

    def rest(self, agent_id: str) -> None:
        self._staff.idle.add(agent_id)

    async def stop(self, drain: float) -> None:
        async with self._turn:
            self._loop.cancel()
            await self._staff.stop(drain)
            self._seal()
            await self._presence.stop()

    def _is_sound(self, control: Control, pattern: Pattern) -> bool:
        role = control.role(pattern.role)
        if isinstance(pattern, ev.ReflexSigned):
            reaches_target = pattern.agreement >= role.reflex_target > 0 and pattern.behaviour == role.behaviour
            return pattern.threshold is None or reaches_target
        cited = self._journal.tasks(pattern.cites)
        scopes = [(task.request.role, task.request.principal) for task in cited if task.outcome]
        return len(scopes) == len(pattern.cites) and {*scopes} == {(pattern.role, pattern.principal)}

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
            roots, signed = deployment.import_roots.get(role.name, ()), control.roles.get(role.name)
            if not signed or declared_digest(signed) != digest_of([definition, roots]):
                events.append(control.sign_role(self._key, definition, roots))
                changed[role.name] = role
        events += self._new_keys(
            control, [*roles, *(control.role(name) for name in control.roles if name not in changed)]
        )
        return [Write(None, events, artifacts=deployment.artifacts), *self._voided(changed)] if events else []

    def _new_keys(self, control: Control, roles: list[PinnedRole]) -> list[ev.KeyRegistered]:
        agent_ids = dict.fromkeys([*(id for role in roles for id in role.agent_ids), BRIDGE])
        keys = {id: self._journal.vault.key(id, create=True).public for id in agent_ids}
        return [ev.KeyRegistered(id, key) for id, key in keys.items() if control.keys.get(id) != key]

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

    async def _reconcile(self) -> None:
        seal_due, pause = time.monotonic() + SEAL_EVERY, POLL
        while True:
            await asyncio.sleep(pause)
            try:
                async with self._turn:
                    pause = max(POLL, await self._staff.reconcile())
                    if time.monotonic() > seal_due:
                        seal_due = time.monotonic() + SEAL_EVERY
                        self._seal()
                if time.monotonic() > self._retention_due:
                    self._retention_due = time.monotonic() + RETENTION_EVERY
                    await asyncio.to_thread(self._retire_old_tasks)
            except Exception:
                log.exception("A pass of the reconcile loop failed")
                pause = SEAL_EVERY

    def _seal(self) -> None:
        try:
            old = Seal.newest(self._journal)
            problem = old and old.problem(self._journal, self._journal.control().uuid, self._key.public)
        except JournalDamaged as error:
            problem = str(error)
        if problem:  # a new seal would cover up the damage
            log.error("The journal contradicts its seal, which is kept as evidence: %s", problem)
        elif not old or old.seq != self._journal.head().seq:
            self._journal.db.write_file(SEAL, Seal.of_head(self._journal, self._key).encode())


def _needs_new_process(before: Control, deployment: Deployment, role: PinnedRole) -> bool:
    """Python cannot take back an import."""
    if (signed := before.roles.get(role.name)) is None:
        return False
    is_rebundled = bundle_in(signed.import_roots) != bundle_in(deployment.import_roots.get(role.name, ()))
    is_rehoused = bool(role.workspace) != bool(before.role(role.name).workspace)  # which decides its node
    return (
        is_rebundled or is_rehoused or any(code.path and code not in before.role(role.name).code for code in role.code)
    )
