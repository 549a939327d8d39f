"""The arbiter: holds the collective's key, signs roles, and keeps the running actors true to the journal."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control, Pattern, declared_digest
from acc_ray.core.decisions import asked_digest, is_approved
from acc_ray.core.errors import AccError, JournalDamaged, ToolError
from acc_ray.core.keys import ARBITER
from acc_ray.core.proposals import amended
from acc_ray.core.roles import INFUSE, SPAWN
from acc_ray.core.values import JsonObject
from acc_ray.governance.changes import change, new_keys
from acc_ray.governance.rogue import Reading
from acc_ray.journal.seals import SEAL, Seal
from acc_ray.memory.forgetting import retire
from acc_ray.runtime.deployment import Deployment
from acc_ray.runtime.governor import Governor
from acc_ray.runtime.presence import Presence, Site
from acc_ray.runtime.staff import DRAIN, Host, Staff

POLL = 0.05
SEAL_EVERY = 5.0
RETENTION_EVERY = 600.0
log = logging.getLogger(__name__)


class Arbiter:
    def __init__(self, site: Site, host: Host, on_fenced: Callable[[], None]) -> None:
        self._presence = Presence(site, ARBITER, on_fenced)
        self._journal = self._presence.journal
        self._governor = Governor(self._journal, host)
        self._turn = asyncio.Lock()
        self._staff = Staff(self._journal, host)
        self._must_purge = False
        self._retention_due = time.monotonic() + RETENTION_EVERY
        self._loop = asyncio.create_task(self._reconcile())

    async def deploy(self, deployment: Deployment) -> None:
        """Sign what changed, and return once every actor answers."""
        async with self._turn:
            stale = deployment.stale_actors(self._journal.control())
            await self._staff.dismiss(stale, DRAIN)  # first, so that they finish on the code that they have
            deployment.sign(self._journal)
            await self._staff.start()
            await asyncio.to_thread(self._retire_old_tasks)
            self._seal()

    def adopt(self, patterns: list[Pattern]) -> None:
        """Sign what the memory has learned: a note whose episodes were reviewed, a reflex that its role asks for."""
        change(self._journal, lambda control: [each for each in patterns if self._is_sound(control, each)])

    def drifted(self, scores: dict[str, Reading]) -> None:
        self._governor.supervisor.drifted(scores)

    async def amend(self, task_id: str, tool: str, args: JsonObject) -> str:
        """Carry out a proposal, once, and only if the operator signed an approval of exactly this one."""
        task, control = self._journal.task(task_id), self._journal.control()
        running = (state.call for state in task.calls() if state.status == "intended")
        questions = [task.questions.get(call.id) for call in running if (call.tool, call.args) == (tool, args)]
        approved = [
            q.asked.id for q in questions if q and is_approved(control, asked_digest(task_id, q.asked), q.answered)
        ]
        if not approved:
            raise ToolError("no person has approved this proposal.")
        if tool == INFUSE:
            from acc_ray.runtime.installing import infuse

            return await asyncio.to_thread(infuse, self._journal, args["pack"], f"approval {approved[0]}")
        done = {getattr(record.body, "decision", "") for record in self._journal.records(kinds=["role.signed"])}

        def events(control: Control, decision: str) -> list[ev.Event]:
            old, role = control.roles[args["role"]], amended(control.declared_role(args["role"]), tool, args)
            signed = control.sign_role(self._journal.key(ARBITER), role.model_dump(mode="json"), old.import_roots)
            self._staff.summon(role.agent_ids[-1:] if tool == SPAWN else [])
            signed = replace(signed, decision=decision, declared=declared_digest(old))
            return [signed, *new_keys(self._journal, control, role.agent_ids)]

        for decision in [decision for decision in approved if decision not in done][:1]:
            change(self._journal, partial(events, decision=decision))
        return f"Approved and done: {args['role']} has {'one more agent' if tool == SPAWN else 'changed'}."

    def rest(self, agent_id: str) -> None:
        self._staff.idle.add(agent_id)

    async def stop(self, drain: float) -> None:
        async with self._turn:
            self._loop.cancel()
            await self._governor.stop()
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
                    self._must_purge |= retire(
                        self._journal, self._journal.key(ARBITER), role.name, role.retention_days
                    )
            if self._must_purge:
                self._journal.db.purge(rewrite=False)
                self._must_purge = False
        except AccError as error:
            log.warning("Retention will be tried again: %s", error)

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
            problem = old and old.problem(self._journal, self._journal.control())
        except JournalDamaged as error:
            problem = str(error)
        if problem:  # a new seal would cover up the damage
            log.error("The journal contradicts its seal, which is kept as evidence: %s", problem)
        elif not old or old.seq != self._journal.head().seq:
            self._journal.db.write_file(SEAL, Seal.of_head(self._journal, self._journal.key(ARBITER)).encode())
