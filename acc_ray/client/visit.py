"""The collective as one caller from outside may use it. Every protocol of the gateway goes through here."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from acc_ray.client import oversight
from acc_ray.client.channel import Channel
from acc_ray.client.memory import RoleMemory
from acc_ray.client.oversight import Decision
from acc_ray.client.task import Task
from acc_ray.core.access import Caller
from acc_ray.core.errors import Forbidden, NotFound, NotRunning, suggest
from acc_ray.core.memories import Memory
from acc_ray.core.results import Result
from acc_ray.core.roles import ANY_ROLE, EVERY_ROLE, PROPOSALS, PinnedRole
from acc_ray.core.values import JsonObject, checked_name, digest_of
from acc_ray.journal.reader import END
from acc_ray.journal.schema import TaskRow
from acc_ray.runtime.intake import Submission
from acc_ray.telemetry.context import checked_traceparent

_INSIDE = "An operator can see the cause with `acc logs`."
# The other details may name servers, paths or people, or quote an answer that was withheld.
_TOLD = ("cancelled", "approval")
_ADVICE = {"context_overflow": "It does not fit the model's window. Shorten the input."}


class Visit:
    def __init__(
        self,
        channel: Channel,
        caller: Caller,
        traceparent: str = "",
        waits: set[asyncio.Timeout] | None = None,
        served: str = "",
    ) -> None:
        """Whoever holds `waits` can cut those of `run` short."""
        self._served = served  # a private role that this gateway was started for
        self._waits = set() if waits is None else waits
        self._channel, self._journal, self.caller, self._trace = channel, channel.journal, caller, traceparent

    def roles(self) -> dict[str, str]:
        """The purpose of each that it may call."""
        self.caller.need("requester")
        control = self._channel.control()
        own = {
            role.name: role.purpose
            for role in map(control.role, control.roles)
            if role.replicas and self._is_offered(role)
        }
        return {name: text for name, text in (own | control.offers).items() if self.caller.may("requester", name)}

    def check_role(self, name: str) -> str:
        """One that it may not call is as good as absent."""
        with suppress(NotFound):
            if (
                self.caller.may("requester", name)
                and (role := self._channel.role(name)).replicas
                and self._is_offered(role)
            ):
                return name
        raise NotFound(f"There is no role {name!r:.80} that you may call. {suggest(name[:80], self.roles())}")

    def submission(self, role: str, input: object, *, wait: bool, key: str | None = None, **options: Any) -> Submission:
        """The same key gives the same task, and means nothing to another caller."""
        caller = self.caller
        if role != ANY_ROLE or not caller.may("requester", EVERY_ROLE):
            self.check_role(role)
        if key is not None:
            options["id"] = f"k-{digest_of([caller.principal, checked_name('Idempotency-Key', key)])[:32]}"
        options |= {"principal": caller.principal, "untrusted": caller.untrusted or options.get("untrusted", False)}
        submission = self._channel.submission(role, input, wait, options)
        if role == ANY_ROLE:
            self.check_role(submission.request.role)
        return replace(submission, trace=checked_traceparent(self._trace))

    async def submit(self, submission: Submission) -> Task:
        await self._channel.loop.wait(self._channel.submit(submission))
        return Task(self._channel, submission.task_id)

    async def run(self, submission: Submission, patience: float) -> Result:
        """The task once it has ended, needs a person or has outlasted the caller's patience."""
        with suppress(TimeoutError, NotRunning):
            async with asyncio.timeout(patience) as wait:
                self._waits.add(wait)
                try:
                    return await self._channel.loop.wait(self._channel.run(submission))
                finally:
                    self._waits.discard(wait)
        return (await self.submit(replace(submission, wait=False))).peek()  # an error would invite a second task

    def task(self, id: str) -> Task:
        """Another's is as good as absent."""
        self.caller.need("requester")
        for row in self._journal.task_rows([checked_name("task's id", id)]):
            if row.role and (self.caller.is_operator or (row.principal == self.caller.principal and not row.parent)):
                return Task(self._channel, id)
        raise NotFound(f"You have no task {id!r}.")

    def rows(self, session: str | None = None, limit: int = 100) -> Sequence[TaskRow]:
        """Of its own tasks, the newest first."""
        self.caller.need("requester")
        return self._journal.asked_by(self.caller.principal, session and checked_name("session's id", session), limit)

    def shown(self, result: Result) -> JsonObject:
        """The handle on a task."""
        waiting = Task(self._channel, result.task_id).decisions() if result.state == "waiting" else []
        is_draft = result.partial and not self.may_watch(result.role)  # which its reviewer may have refused
        return {
            "task_id": result.task_id,
            "role": result.role,
            "state": result.state,
            "reason": result.reason,
            "detail": self.detail(result.reason, result.detail),
            "output": None if is_draft else result.output,
            "partial": result.partial and not is_draft,
            "source": result.source,
            "usage": msgspec.structs.asdict(result.usage),
            "decisions": [decision.id for decision in waiting],
            "location": f"/v1/tasks/{result.task_id}",
        }

    def detail(self, reason: str, text: str) -> str:
        return text if self.caller.is_operator or reason in _TOLD else text and _ADVICE.get(reason, _INSIDE)

    def may_watch(self, role: str) -> bool:
        """Whether it is shown tools' arguments and results. They would be a way around a check on the answer."""
        pinned = self._channel.role(role)
        is_open = "output" not in pinned.ruled and pinned.pii.output == pinned.pii.input == "allow"
        return self.caller.is_operator or (is_open and not pinned.reviewer)

    def recall(self, role: str, query: str, k: int) -> Sequence[Memory]:
        """Of its own alone: what is shared is the role's knowledge, and reaches callers through its answers."""
        found = RoleMemory(self._channel, self.check_role(role), self.caller.principal).recall(query, k)
        return [memory for memory in found if memory.principal == self.caller.principal]

    def decisions(self, limit: int = END) -> Sequence[Decision]:
        self.caller.need("reviewer")
        return oversight.pending(self._journal, None, limit, self._may_review)

    def answer(self, id: str, answer: str, reason: str) -> str:
        """Returns the id of its task."""
        if (decision := next((each for each in self._decisions_beside(id) if each.id == id), None)) is None:
            raise NotFound(f"No decision {id!r:.80} is open to you.")
        if decision.principal == self.caller.principal and not self.caller.is_operator:
            raise Forbidden("Only an operator answers for a task of their own. Ask another reviewer.")
        return oversight.answer(self._channel, decision, answer, reason, self.caller.principal)

    def _decisions_beside(self, id: str) -> Sequence[Decision]:
        self.caller.need("reviewer")
        is_known = self._journal.has_decision(checked_name("decision's id", id))
        return (
            oversight.pending(self._journal, self._journal.decision(id).task, END, self._may_review) if is_known else ()
        )

    def _is_offered(self, role: PinnedRole) -> bool:
        return not role.private or self.caller.is_operator or role.name in (self._served, *self.caller.roles)

    def _may_review(self, decision: Decision) -> bool:
        changes_the_collective = decision.kind == "proposal" or decision.tool in PROPOSALS
        return self.caller.is_operator if changes_the_collective else self.caller.may("reviewer", decision.role)
