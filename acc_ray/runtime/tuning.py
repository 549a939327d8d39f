"""The arbiter's tuning of the roles that ask for it."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core.control import Control
from acc_ray.core.roles import PinnedRole, narrower
from acc_ray.core.setpoints import bounds_of, values_of
from acc_ray.governance.changes import change
from acc_ray.governance.tuner import DRIFT_LIMIT, REACH, STEPS, Tuner, reward
from acc_ray.journal.journal import Journal

TUNER = "tuner"


class Tuning:
    def __init__(self, journal: Journal, drift_of: Callable[[str], float]) -> None:
        self._journal, self._drift_of = journal, drift_of
        self._tuners: dict[str, tuple[object, Tuner]] = {}
        self._windows: dict[str, list[str]] = defaultdict(list)

    def look(self, control: Control, ended: Sequence[str]) -> None:
        """A task counts if it began under the values that are on trial, and not in AUTO, where nobody is watching."""
        tuned = {role.name: role for role in map(control.role, control.roles) if role.tuned}
        rows = self._journal.task_rows(ended) if tuned else []
        new = [r.id for r in rows if r.role in tuned and r.seq > control.seqs.get(f"setpoints.signed/{r.role}", 0)]
        for task in (task for task in self._journal.tasks(new) if not task.request.is_trial):
            role = tuned[task.request.role]
            if narrower(role.mode, task.request.mode) != "AUTO" and task.state != "cancelled" and task.turns:
                self._windows[role.name].append(task.id)
        for role in tuned.values():
            if len(self._windows[role.name]) >= role.setpoints.tune_every:
                self._step(control, role, self._windows.pop(role.name))

    def _step(self, control: Control, role: PinnedRole, window: list[str]) -> None:
        held, tasks = control.setpoints_of(role.name), self._journal.tasks(window)
        tuner = self._tuner(control, role, held)
        if not (tasks and tuner.centre):
            return
        mean = statistics.fmean(reward(task, role.budget.tokens) for task in tasks)
        if role.levels or max(map(self._drift_of, role.agent_ids), default=0) >= DRIFT_LIMIT:
            tuner.signs, tuner.first = {}, None
            values, why = tuner.values(), "The role drifts, or has an agent on the ladder, so the trial is called off."
        else:
            values, why = tuner.next_values(mean), f"The mean reward of the last {len(tasks)} tasks was {mean:.3f}."
        if values != {name: values_of(role)[name] for name in values} or tuner.signs:
            signed = replace(held, values=held.values | values, by=TUNER, reason=why)
            change(self._journal, lambda now: [signed] if now.setpoints_of(role.name) == held else [])

    def _tuner(self, control: Control, role: PinnedRole, held: ev.SetpointsSigned) -> Tuner:
        """It begins afresh after a person's change."""
        identity = control.roles[role.name].version, held.pinned, held.set_at
        if role.name not in self._tuners or self._tuners[role.name][0] != identity:
            free = [name for name in STEPS if name not in (*held.pinned, *role.pinned)]
            free = [name for name in free if role.memory or name.startswith("max_")]
            now, declared, bounds = values_of(role), values_of(control.declared_role(role.name)), {}
            for name in free:
                limits, reach = bounds_of(role, name), REACH * STEPS[name]
                least, most = min(declared[name] - reach, now[name]), max(declared[name] + reach, now[name])
                bounds[name] = max(limits["minimum"], least), min(limits["maximum"], most)
            self._tuners[role.name] = identity, Tuner({name: now[name] for name in free}, bounds)
        return self._tuners[role.name][1]
