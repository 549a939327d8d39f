"""The quarantine, as a person works through it. Its entries are decisions, so `oversight` answers them too."""

from collections.abc import Sequence
from dataclasses import dataclass

from acc_ray.client import oversight
from acc_ray.client.channel import Channel, operator_name, operator_reason
from acc_ray.core import events as ev
from acc_ray.core.display import clock
from acc_ray.core.errors import BadInput, NotFound
from acc_ray.core.task import TaskState
from acc_ray.drive import quarantine
from acc_ray.drive.holdings import Holdings
from acc_ray.drive.placing import write
from acc_ray.drive.quarantine import WAIVER
from acc_ray.governance.proposals import ADMIT, HELD, INSTALL
from acc_ray.journal.commit import Write
from acc_ray.runtime import installing


@dataclass(frozen=True)
class Held:
    id: str
    status: str  # pending, held, approved, rejected or failed
    name: str
    source: str
    received: str
    problems: dict[str, str]  # when it came
    signer: str
    hash: str
    says: str


class Quarantine:
    """`team.quarantine`."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._journal = channel, channel.journal

    def show(self, id: str) -> Held:
        return self._held(self._task(id))

    def validate(self, id: str) -> dict[str, str]:
        """What fails now, by the name of each check."""
        if (asked := _asked(self._task(id))).tool == ADMIT:
            return quarantine.problems_now(self._journal, self._holdings().hostile, asked.args)
        try:
            installing.check(self._journal, asked, "")
        except BadInput as error:
            return {"installable": str(error)}
        return {}

    def approve(self, id: str, reason: str = "", *, allow_unsigned: bool = False, by: str | None = None) -> None:
        """The checks run again. Only a genome that you brought yourself can do without a signature."""
        self._task(id)
        oversight.answer(self._channel, id, "approved", f"{WAIVER * allow_unsigned} {reason}".strip(), by)

    def reject(self, id: str, reason: str = "", *, hostile: bool = False, by: str | None = None) -> None:
        """Hostile content is refused from then on, under any name, and leaves every tier."""
        entry, holdings = self.show(id), self._holdings()
        if hostile and entry.status == "approved" and self._task(id).request.input == INSTALL:
            raise BadInput(
                f"{entry.name} is installed. List its roles under `agents` with `replicas: 0`, and run `acc up`."
            )
        if not hostile or entry.status in ("pending", "held"):
            oversight.answer(self._channel, id, "rejected", reason, by)

        def removal() -> Sequence[ev.Event]:
            return [
                ev.GenomesRemoved(
                    tuple(s for s in holdings.live.values() if holdings.stored[s].hash == entry.hash), entry.hash
                )
            ]

        if hostile and entry.hash:
            write(self._journal, holdings, removal, "found hostile", operator_name(by))

    def hold(self, id: str, reason: str = "", *, release: bool = False, by: str | None = None) -> None:
        """Nobody can approve it until it is released."""
        detail = f"{'Released' if release else 'Held'} by {operator_name(by)}. {operator_reason(self._journal, reason)}"
        parked = ev.TaskParked("approval" if release else HELD, detail.strip())
        self._journal.write(self._channel.key, Write(self._task(id).id, [parked]))

    def list(self, all: bool = False, limit: int | None = None) -> Sequence[Held]:
        """The open ones, oldest first."""
        rows = sorted((row for row in self._journal.proposals() if all or row.answer is None), key=lambda row: row.seq)
        tasks = self._journal.tasks([row.task for row in rows[:limit]])
        return [self._held(task) for task in tasks if task.request.input in (ADMIT, INSTALL)]

    def _holdings(self) -> Holdings:
        return Holdings(self._journal).catch_up(self._channel.control())

    def _task(self, id: str) -> TaskState:
        task = self._journal.task(self._journal.decision(id).task) if self._journal.has_decision(id) else None
        if not (task and task.id.startswith("proposal-") and task.request.input in (ADMIT, INSTALL)):
            raise NotFound(f"The quarantine has no entry {id!r}. `acc quarantine list --all` shows those that it has.")
        return task

    def _held(self, task: TaskState) -> Held:
        (question,) = task.questions.values()
        args, answer = question.asked.args, question.answered and question.answered.answer
        status = (
            "failed"
            if task.state == "failed"
            else answer or (HELD if task.parked and task.parked.reason == HELD else "pending")
        )
        received = clock(self._journal.task_rows([task.id])[0].created_at)
        more = (args.get(key) or "" for key in ("signer", "hash", "advice"))
        return Held(question.asked.id, status, args.get("name", ""), args["source"], received, args["problems"], *more)


def _asked(task: TaskState) -> ev.DecisionRequested:
    return next(iter(task.questions.values())).asked
