"""The handle on a collective."""

import atexit
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from acc_ray.client import oversight, peers
from acc_ray.client.access import Access
from acc_ray.client.batch import Batch
from acc_ray.client.channel import Channel, MapOptions, Options, PlanOptions, handling, operator_name, operator_reason
from acc_ray.client.checkpoints import Checkpoints
from acc_ray.client.feedback import give
from acc_ray.client.follow import Feed, Records
from acc_ray.client.governing import Governing, verified
from acc_ray.client.memory import RoleMemory, ask, forget
from acc_ray.client.oversight import Decision, Decisions
from acc_ray.client.peers import Peers
from acc_ray.client.plans import PlanRun, PlanSource, plan_submission
from acc_ray.client.session import Session, SessionInfo, sessions_in
from acc_ray.client.standing import Standings, StandingTask, establish, on_cron, standings, until_met
from acc_ray.client.status import Agents, Status, status_of
from acc_ray.client.task import Task, aperform, perform, submit
from acc_ray.config.project import StrPath
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, BadInput, NotRunning
from acc_ray.core.keys import ARBITER
from acc_ray.core.plans import Plan
from acc_ray.core.results import Result
from acc_ray.core.roles import Budget
from acc_ray.core.rules import Rule
from acc_ray.core.values import checked_name
from acc_ray.journal.commit import Write
from acc_ray.journal.home import write_named
from acc_ray.journal.leases import Leases
from acc_ray.journal.seals import Seal
from acc_ray.journal.verify import Verification
from acc_ray.memory.forgetting import Forgetting, Wanted
from acc_ray.memory.stats import Learning
from acc_ray.runtime.crew import Crew
from acc_ray.runtime.observer import RoleMetrics
from acc_ray.runtime.roster import OBSERVER

if TYPE_CHECKING:
    from acc_ray.client.hooks import Hooks


class Collective(Governing, Displayed):
    """From `acc.start` or `acc.connect`. It may be shared among threads and event loops."""

    def __init__(self, channel: Channel, created: bool) -> None:
        self._channel, self._journal, self._created = channel, channel.journal, created
        self.name, self.home = channel.journal.control().name, channel.journal.home.path
        if created and channel.crew and channel.crew.holder.kind == "private":
            atexit.register(self._at_exit)

    def __repr__(self) -> str:
        return f"<Collective {self.name} in {self.home}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._created and self._channel.crew:
            self.stop(drain=0 if isinstance(error, KeyboardInterrupt) else 30)
        self.close()

    # Work

    def run(self, role: str, input: object, *, timeout: float | None = None, **options: Unpack[Options]) -> Result:
        """Do one task. Raises TaskError if it does not complete, and TaskWaiting if it needs a person."""
        return perform(self._channel, self._channel.submission(role, input, True, options), timeout)

    async def arun(self, role: str, input: object, **options: Unpack[Options]) -> Result:
        return await aperform(self._channel, self._channel.submission(role, input, True, options))

    def submit(self, role: str, input: object, **options: Unpack[Options]) -> Task:
        """Returns once the task is on disk. The same id with the same input gives the same task."""
        return Task(self._channel, submit(self._channel, self._channel.submission(role, input, False, options)))

    async def asubmit(self, role: str, input: object, **options: Unpack[Options]) -> Task:
        submission = self._channel.submission(role, input, False, options)
        await self._channel.loop.wait(self._channel.submit(submission))
        return Task(self._channel, submission.task_id)

    def map(
        self,
        role: str,
        inputs: Iterable[object],
        *,
        concurrency: int = 64,
        name: str | None = None,
        ids: Iterable[object] | None = None,
        progress: bool | None = None,
        **options: Unpack[MapOptions],
    ) -> Batch:
        """One task for each input. Called again with the same name, it does only the rows that have not ended."""
        return Batch.of(self._channel, role, inputs, name, ids, options).finish(concurrency, progress)

    def batch(self, name: str) -> Batch:
        """The rows of an earlier `map` that were accepted, as they stand."""
        return Batch.load(self._channel, name)

    def task(self, id: str) -> Task:
        request = self._journal.task(str(id)).request
        return (StandingTask if request.standing else PlanRun if request.plan else Task)(self._channel, str(id))

    def session(self, role: str, id: str | None = None, principal: str | None = None) -> Session:
        return Session(self._channel, self._channel.role(role).name, id, handling(principal)[0])

    def sessions(self) -> list[SessionInfo]:
        """The newest first."""
        return sessions_in(self._channel)

    # Plans and standing work

    def run_plan(
        self,
        plan: PlanSource,
        input: object = None,
        *,
        id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[PlanOptions],
    ) -> Result:
        """As `run`, for an acc.Plan, a dict or a file."""
        return perform(self._channel, plan_submission(self._channel, plan, input, id, True, options), timeout)

    def submit_plan(
        self, plan: PlanSource, input: object = None, *, id: str | None = None, **options: Unpack[PlanOptions]
    ) -> PlanRun:
        return PlanRun(
            self._channel, submit(self._channel, plan_submission(self._channel, plan, input, id, False, options))
        )

    def schedule(
        self,
        name: str,
        cron: str,
        work: str | Plan,
        input: object = None,
        *,
        timezone: str = "UTC",
        **options: Unpack[PlanOptions],
    ) -> StandingTask:
        """Give a role that input, or run a plan, at set times."""
        channel, standing = self._channel, on_cron(name, cron, timezone)
        if isinstance(work, str):
            return establish(
                channel, channel.request(channel.chosen_role(work, input, None), input, **options), standing
            )
        return establish(channel, plan_submission(channel, work, input, None, False, options).request, standing)

    def objective(
        self,
        goal: str,
        *,
        name: str | None = None,
        role: str = "assistant",
        every: float = 300,
        budget: Budget | None = None,
        **options: Unpack[PlanOptions],
    ) -> StandingTask:
        """Have a role work towards a goal, now and then every so many seconds, until it is met or the budget spent."""
        if self._channel.role(role).output:
            raise BadInput(
                f"Role {role!r} has an output schema, and so could not say that the goal is met. Use another."
            )
        return establish(self._channel, self._channel.request(role, goal, **options), until_met(name, every, budget))

    def schedules(self) -> Standings:
        return standings(self._channel, "schedule")

    def objectives(self) -> Standings:
        return standings(self._channel, "objective")

    # Peers

    def invite(
        self,
        id: str,
        roles: Sequence[str],
        *,
        rate_per_minute: float = 60_000,
        expires_in: float = 7 * 86_400,
        by: str | None = None,
    ) -> str:
        """A secret line with which the collective of that name can join once, and then call these roles."""
        return peers.invite(self._channel, id, roles, rate_per_minute, expires_in, by)

    def join(self, invite: str, *, rules: Sequence[Rule] = (), by: str | None = None) -> str:
        """Pin the inviter's key, and return its name. The rules judge every input that is about to leave for it."""
        return peers.join(self._channel, invite, rules, by)

    def peers(self) -> Peers:
        return peers.peers_of(self._journal)

    def remove_peer(self, name: str, *, by: str | None = None) -> None:
        peers.remove(self._channel, name, by)

    # The outside

    @cached_property
    def access(self) -> Access:
        return Access(self._channel)

    @cached_property
    def hooks(self) -> "Hooks":
        from acc_ray.client.hooks import Hooks

        return Hooks(self._channel)

    # Memory

    def memory(self, role: str, principal: str | None = None) -> RoleMemory:
        return RoleMemory(self._channel, role, principal)

    def feedback(
        self,
        task: str | Task | Result | Iterable[Mapping[str, Any]],
        *,
        output: object = None,
        good: bool | None = None,
        comment: str = "",
        by: str | None = None,
    ) -> int:
        """Give the right output, or say whether the answer was good. For many, pass dicts that have a `task_id` too."""
        if isinstance(task, Mapping):
            task = [task]
        elif isinstance(task, str) or not isinstance(task, Iterable):
            task = [{"task_id": _id_of(task), "output": output, "good": good, "comment": comment}]
        return give(self._channel, task, by)

    def learn(self, role: str) -> Learning:
        """Consolidate notes and calibrate the reflex now, which also happens by itself."""
        ask(self._channel, "learn", self._channel.role(role).name)
        return self.memory(role).stats()

    def index_memory(self) -> None:
        """Wait until all that the journal holds can be recalled."""
        ask(self._channel, "settle")

    def forget(
        self,
        *,
        task: str | Task | Result | Iterable[str | Task | Result] = (),
        ids: Iterable[int] = (),
        principal: str | None = None,
        source: str | None = None,
        reason: str = "",
        by: str | None = None,
        dry_run: bool = False,
    ) -> Forgetting:
        """Erase these for good, with all that was made of them. Open tasks are left, and listed."""
        tasks = task if isinstance(task, Iterable) and not isinstance(task, str) else [task]
        names = {"principal": principal, "source": source}
        principal, source = (None if name is None else checked_name(what, name) for what, name in names.items())
        ids = [*ids] if isinstance(ids, Iterable) else [ids]
        if not all(isinstance(id, int) for id in ids):
            raise BadInput("ids takes a list of the numbers that recall gives.")
        wanted = Wanted(frozenset(map(_id_of, tasks)), frozenset(ids), principal, source)
        return forget(self._channel, wanted, reason, by, dry_run)

    # Oversight

    def decisions(self) -> Decisions:
        return oversight.pending(self._journal)

    def approve(self, id: str | Decision, reason: str = "", *, by: str | None = None) -> Task:
        return Task(self._channel, oversight.answer(self._channel, id, "approved", reason, by))

    def reject(self, id: str | Decision, reason: str = "", *, by: str | None = None) -> Task:
        return Task(self._channel, oversight.answer(self._channel, id, "rejected", reason, by))

    def resolve(
        self, id: str | Decision, outcome: Literal["retry", "done", "fail"], reason: str = "", *, by: str | None = None
    ) -> Task:
        """Settle a call in doubt: run it again, take it as done, or fail its task."""
        return Task(self._channel, oversight.answer(self._channel, id, outcome, reason, by))

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._channel)

    def stop_all(self, reason: str = "", *, by: str | None = None) -> None:
        """Once this returns, no tool call starts and no answer is given until `resume`. Tasks wait; none is lost."""
        stop = ev.StopChanged(True, operator_name(by), operator_reason(self._journal, reason))
        self._journal.write(self._channel.key, Write(None, [stop]))

    def resume(self, *, by: str | None = None) -> None:
        self._journal.write(self._channel.key, Write(None, [ev.StopChanged(False, operator_name(by))]))

    # Inspection

    def status(self) -> Status:
        return status_of(self._journal)

    def agents(self) -> Agents:
        return self.status().agents

    def roles(self) -> list[str]:
        return list(self._journal.control().roles)

    def metrics(self) -> list[RoleMetrics]:
        """The observer's figures for the last minute."""
        try:
            return list(self._channel.loop.block(self._crew().call(OBSERVER, "metrics"), 30))
        except (ConnectionError, TimeoutError) as error:
            raise NotRunning(f"The observer cannot be reached ({error}). Try again in a moment.") from None

    def events(self, after: int = 0) -> Records:
        return Records(self._journal.records(after))

    def follow(self, after: int = 0) -> Feed[ev.Record]:
        """Every event past a cursor, without end."""

        def tail() -> Iterator[ev.Record | None]:
            cursor = after
            while True:
                for record in self._journal.records(cursor):
                    cursor = record.seq
                    yield record
                yield None

        return Feed(tail)

    def verify(self, *seals: StrPath, policy: bool = False) -> Verification:
        """Check the whole journal, against the arbiter's newest seal and any that were exported."""
        return verified(self._journal, seals, policy)

    def export_seal(self, path: StrPath) -> None:
        """Sign the journal's head, for keeping somewhere else."""
        write_named(Path(path), Seal.of_head(self._journal, self._journal.key(ARBITER)).encode())

    def backup(self, path: StrPath, *, passphrase: str | None = None) -> int:
        """The journal and its keys, as one encrypted file. Returns its number of events."""
        from acc_ray.client.backup import back_up

        return back_up(self._journal, Path(path), passphrase)

    def tables(self) -> list[Table]:
        return [*self.status().tables(), *self.decisions().tables()]

    # The end

    def stop(self, drain: float = 30) -> None:
        """End the actors. Running tasks get `drain` seconds; the rest go on at the next start."""
        crew = self._crew()
        try:
            self._channel.loop.block(crew.stop(drain))
            Leases(self._journal).release_all(crew.holder.id)
        finally:
            self._leave(stopped=True)

    def close(self) -> None:
        """Let go of the collective, which runs on unless this process's own Ray cluster holds it."""
        self._leave(stopped=False)

    def _leave(self, stopped: bool) -> None:
        atexit.unregister(self._at_exit)
        crew = self._channel.crew
        self._channel.close()
        if crew:
            crew.leave(stopped)

    def _at_exit(self) -> None:
        try:
            self.stop(drain=0)
        except AccError:
            self.close()

    def _crew(self) -> Crew:
        if self._channel.crew is None:
            raise NotRunning(f"This handle has no actors of {self.name!r}. Get one from acc.start or acc.connect.")
        return self._channel.crew


def _id_of(task: object) -> str:
    return (
        task.id
        if isinstance(task, Task)
        else task.task_id
        if isinstance(task, Result)
        else checked_name("task's id", task)
    )


def channel_of(team: Collective) -> Channel:
    """For the views that are built on the client."""
    return team._channel
