"""The handle on a collective."""

import atexit
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TypedDict, Unpack

from msgspec.structs import replace

from acc_ray.client import oversight
from acc_ray.client.batch import Batch
from acc_ray.client.channel import Channel, new_id, operator_name, operator_reason
from acc_ray.client.checkpoints import Checkpoints
from acc_ray.client.feedback import give
from acc_ray.client.follow import Feed, Records
from acc_ray.client.images import ImageSource, read_images
from acc_ray.client.memory import RoleMemory, ask, forget
from acc_ray.client.oversight import Decision, Decisions
from acc_ray.client.session import Session
from acc_ray.client.status import Agents, Status, status_of
from acc_ray.client.task import Task
from acc_ray.config.project import StrPath
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import AccError, BadInput, NotRunning
from acc_ray.core.keys import ARBITER
from acc_ray.core.results import Result
from acc_ray.core.values import checked_input, checked_name
from acc_ray.journal.chain import artifact_digest
from acc_ray.journal.commit import Write
from acc_ray.journal.leases import Leases
from acc_ray.journal.seals import Seal
from acc_ray.journal.verify import Verification, verify
from acc_ray.memory.forgetting import Forgetting, Wanted
from acc_ray.memory.stats import Learning
from acc_ray.runtime.crew import Crew
from acc_ray.runtime.intake import Submission
from acc_ray.runtime.observer import RoleMetrics
from acc_ray.runtime.roster import OBSERVER


class _Handling(TypedDict, total=False):
    mode: str | None  # can narrow the role's mode, and never widens it
    untrusted: bool  # the input taints the task
    require: Sequence[str]  # tools that must have run before the task can complete


class TurnOptions(_Handling, total=False):
    id: str | None
    images: Sequence[ImageSource]  # paths or bytes


class MapOptions(_Handling, total=False):
    principal: str | None


class Options(TurnOptions, MapOptions, total=False):
    session: str | None


class Collective(Displayed):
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
        submission = self._submission(role, input, True, options)
        task = Task(self._channel, submission.task_id)
        try:
            return task.checked(self._channel.loop.block(self._channel.run(submission), timeout))
        except TimeoutError:
            raise task.overdue(timeout) from None

    async def arun(self, role: str, input: object, **options: Unpack[Options]) -> Result:
        submission = self._submission(role, input, True, options)
        result = await self._channel.loop.wait(self._channel.run(submission))
        return Task(self._channel, submission.task_id).checked(result)

    def submit(self, role: str, input: object, **options: Unpack[Options]) -> Task:
        """Returns once the task is on disk. The same id with the same input gives the same task."""
        submission = self._submission(role, input, False, options)
        self._channel.loop.block(self._channel.submit(submission))
        return Task(self._channel, submission.task_id)

    async def asubmit(self, role: str, input: object, **options: Unpack[Options]) -> Task:
        submission = self._submission(role, input, False, options)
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
        if isinstance(inputs, str | bytes | dict) or hasattr(inputs, "columns"):
            raise BadInput(f"map takes a sequence of inputs, such as one column, not a {type(inputs).__name__}.")
        name = checked_name("batch's name", name) if name is not None else f"batch{new_id()[1:]}"
        template, values = self._channel.request(role, "-", batch=name, **options), list(inputs)
        rows = []
        for position, (row_id, value) in enumerate(zip(_row_ids(ids, len(values)), values, strict=True)):
            try:
                request = replace(template, input=checked_input(value))
            except BadInput as error:
                raise BadInput(f"Row {row_id}: {error}") from None
            rows.append(Submission(f"{name}/{row_id}", request, True, self._channel.headless, position))
        return Batch.plan(self._channel, name, rows).finish(concurrency, progress)

    def batch(self, name: str) -> Batch:
        """The rows of an earlier `map` that were accepted, as they stand."""
        return Batch.load(self._channel, name)

    def task(self, id: str) -> Task:
        return Task(self._channel, self._journal.task(str(id)).id)

    def session(self, role: str, id: str | None = None, principal: str | None = None) -> Session:
        request = self._channel.request(role, "-", principal, session=f"s{new_id()[1:]}" if id is None else id)
        return Session(self, self._channel, role, request.session or "", request.principal)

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

    def verify(self, *seals: StrPath) -> Verification:
        """Check the whole journal, against the arbiter's newest seal and any that were exported."""
        return verify(self._journal, [Path(seal) for seal in seals])

    def export_seal(self, path: StrPath) -> None:
        """Sign the journal's head, for keeping somewhere else."""
        try:
            Seal.of_head(self._journal, self._journal.home.key(ARBITER)).write(Path(path))
        except OSError as error:
            raise BadInput(f"The seal cannot be written to {path}: {error.strerror}.") from None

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

    def _submission(self, role: str, input: object, wait: bool, options: Options) -> Submission:
        rest: dict[str, Any] = dict(options)
        task_id = new_id() if (given := rest.pop("id", None)) is None else checked_name("task's id", given)
        images = read_images(rest.pop("images")) if "images" in rest else ()
        request = self._channel.request(role, input, **rest)
        if images:
            request = replace(request, images=tuple(map(artifact_digest, images)))
        return Submission(task_id, request, wait, self._channel.headless, images=images)


def _id_of(task: object) -> str:
    return (
        task.id
        if isinstance(task, Task)
        else task.task_id
        if isinstance(task, Result)
        else checked_name("task's id", task)
    )


def _row_ids(ids: Iterable[object] | None, count: int) -> list[str]:
    names = [checked_name("id of a row", str(id)) for id in (range(count) if ids is None else ids)]
    if len(names) != count:
        raise BadInput(f"map got {count} inputs and {len(names)} ids. Give one id for each input.")
    if len(set(names)) != count:
        raise BadInput(f"The id {Counter(names).most_common(1)[0][0]!r} is given twice. Each row needs its own.")
    return names
