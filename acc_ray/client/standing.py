"""Schedules and objectives, as a person sets and steers them."""

import time
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSimError
from msgspec.structs import replace

from acc_ray.client.channel import Channel, new_id, operator_name
from acc_ray.client.task import Task
from acc_ray.core import events as ev
from acc_ray.core.display import Displayed, Table
from acc_ray.core.errors import BadInput, NotFound, suggest
from acc_ray.core.results import Result, result_of
from acc_ray.core.roles import Budget
from acc_ray.core.standing import next_time, run_request
from acc_ray.core.task import TaskState
from acc_ray.core.values import Json, checked_name, checked_seconds
from acc_ray.journal.cancelling import cancellations
from acc_ray.journal.commit import Write
from acc_ray.runtime.intake import Submission, masked

BATCH = "\nstanding"  # by which they are listed. No batch of a user's can have this name.
OBJECTIVE_BUDGET = Budget(steps=100, tokens=200_000, seconds=3600)
_NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


@dataclass(frozen=True)
class StandingStatus:
    name: str
    role: str
    when: str
    state: str  # scheduled, running, waiting or paused, or how it ended
    next_run: str | None
    runs: int
    tokens: int
    input: Json
    task_id: str


class StandingTask(Task):
    """Its runs are its children, with the ids TASK/1, TASK/2 and so on."""

    def status(self) -> StandingStatus:
        task = self._channel.journal.task(self.id)
        request, standing, run = task.request, _standing(task), task.run
        is_paused = self._channel.journal.control().paused.get(self.id)
        current = self._channel.journal.task_rows([f"{self.id}/{run.number}"]) if run else []
        state = "paused" if is_paused else current[0].state if current else "scheduled"
        state = task.state if task.ended else "cancelled" if task.cancelled_by else state
        due = run.at if run else next_time(standing, self._row().created_at) if standing.cron else time.time()
        return StandingStatus(
            standing.name,
            request.role,
            f"{standing.cron} ({standing.timezone})" if standing.cron else f"every {standing.every:g} s",
            state,
            f"{datetime.fromtimestamp(due, ZoneInfo(standing.timezone)):%Y-%m-%d %H:%M:%S %Z}"
            if state == "scheduled"
            else None,
            run.number - 1 if run else 0,
            task.usage.total_tokens,
            "a plan" if request.plan else request.input,
            self.id,
        )

    def runs(self, last: int = 20) -> list[Result]:
        run = self._channel.journal.task(self.id).run
        numbers = range(max(run.number - last, 1), run.number + 1) if run else ()
        return [*map(result_of, self._channel.journal.tasks([f"{self.id}/{number}" for number in numbers]))][-last:]

    def pause(self, by: str | None = None) -> None:
        """A run that has begun goes on."""
        self._set_pause(True, by)

    def resume(self, by: str | None = None) -> None:
        """After a pause, or with a fresh budget once that is spent."""
        if self.state == "blocked":
            self.retry(by)
        self._set_pause(False, by)

    def run_once(self) -> Task:
        """One more run now, as a task of its own."""
        request = run_request(self.id, self._channel.journal.task(self.id).request)
        self._channel.loop.block(self._channel.submit(submission := Submission(new_id(), request)))
        return Task(self._channel, submission.task_id)

    def tables(self) -> list[Table]:
        status = self.status()
        runs = [(run.task_id, run.state, run.output if run.state == "completed" else run.detail) for run in self.runs()]
        facts = {name.replace("_", " "): fact for name, fact in vars(status).items() if name != "name"}
        return [Table.of(status.name, facts), Table("Runs", ("task", "state", "output"), runs)]

    def _set_pause(self, paused: bool, by: str | None) -> None:
        if self.state in ev.ENDED:
            raise BadInput(f"It has ended as {self.state}. Set it up again.")
        self._channel.journal.write(
            self._channel.key, Write(None, [ev.PauseChanged(self.id, paused, operator_name(by))])
        )


class Standings(dict[str, StandingTask], Displayed):
    """By name."""

    def __missing__(self, name: str) -> StandingTask:
        raise NotFound(f"There is none called {name!r}. {suggest(str(name), self)}")

    def tables(self) -> list[Table]:
        rows = [[*vars(task.status()).values()][:-1] for task in self.values()]
        return [Table("Standing work", ("name", "role", "when", "state", "next run", "runs", "tokens", "input"), rows)]


def on_cron(name: str, cron: str, timezone: str) -> ev.Standing:
    written = " ".join(checked_name("cron expression", cron).split())
    standing = ev.Standing("schedule", _checked(name), _NICKNAMES.get(written.lower(), written), str(timezone))
    try:
        ZoneInfo(standing.timezone)
    except (LookupError, ValueError, OSError):
        raise BadInput(f"{timezone!r:.80} is no time zone. Use a name such as Europe/Oslo or UTC.") from None
    try:
        next_time(standing, time.time())
    except (CronSimError, StopIteration) as error:
        why = str(error) or "It never comes"
        raise BadInput(
            f"{cron!r} is no schedule: {why}. Give minute, hour, day, month and weekday: '0 7 * * 1-5'."
        ) from None
    return standing


def until_met(name: str | None, every: float, budget: Budget | None) -> ev.Standing:
    if not isinstance(budget, Budget | None):
        raise BadInput(f"budget takes an acc.Budget, not {budget!r:.40}.")
    whole = OBJECTIVE_BUDGET.but(**budget.model_dump(exclude_unset=True)) if budget else OBJECTIVE_BUDGET
    share = ev.Share(whole.steps, whole.tokens, round(whole.seconds * 1000))
    return ev.Standing(
        "objective", _checked(name or f"o-{new_id()[-6:]}"), every=checked_seconds("every", every), budget=share
    )


def establish(channel: Channel, request: ev.Request, standing: ev.Standing) -> StandingTask:
    """Given again as it is, nothing changes. Given otherwise, it replaces the one of that name."""
    journal, request = channel.journal, masked(replace(request, standing=standing, batch=BATCH))
    if "/" in request.role:
        raise BadInput("Standing work needs a role of this collective. Give it one that hands the work to that peer.")
    if not channel.role(request.role).replicas:
        raise BadInput(f"Role {request.role!r} has no agents. Raise its replicas.")
    with journal.db.starting():
        old = _newest(channel, standing.kind).get(standing.name)
        if old and old.request == request and not old.cancelled_by and old.state != "failed":
            return StandingTask(channel, old.id)
        task_id, accepted = (
            f"{standing.kind}:{standing.name}:{new_id()[-8:]}",
            ev.TaskAccepted(request, headless=channel.headless or request.check is not None),
        )
        # One commit, so that there are never two, nor none. A run under way is cancelled with its parent.
        ended = cancellations(journal, journal.task_rows([old.id]), operator_name(None)) if old else []
        if old and not old.cancelled_by and journal.control().paused.get(old.id):
            ended.append(Write(None, [ev.PauseChanged(task_id, True, operator_name(None))]))
        journal.commit(channel.key, [*ended, Write(task_id, [accepted])], patient=False)
    return StandingTask(channel, task_id)


def standings(channel: Channel, kind: str) -> Standings:
    kept = (task for task in _newest(channel, kind).items() if kind == "objective" or not task[1].cancelled_by)
    return Standings({name: StandingTask(channel, task.id) for name, task in kept})


def _newest(channel: Channel, kind: str) -> dict[str, TaskState]:
    rows = sorted(channel.journal.task_rows(channel.journal.batch_ids(BATCH)), key=lambda row: row.seq)
    tasks = channel.journal.tasks([row.id for row in rows if row.id.startswith(kind)])
    return {_standing(task).name: task for task in tasks}


def _standing(task: TaskState) -> ev.Standing:
    assert task.request.standing
    return task.request.standing


def _checked(name: str) -> str:
    if len(checked_name("name", name)) > 64 or "/" in name:
        raise BadInput(f"A name has up to 64 characters and no slash, unlike {name!r:.80}.")
    return name
