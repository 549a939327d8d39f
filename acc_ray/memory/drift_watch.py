"""Scoring the answers of every role with memory, as far as a share of the time allows."""

from contextlib import closing
from dataclasses import dataclass, field

from acc_ray.core.control import Control
from acc_ray.core.memories import about
from acc_ray.core.roles import PinnedRole
from acc_ray.governance.rogue import Reading
from acc_ray.journal import news
from acc_ray.journal.journal import Journal
from acc_ray.memory.drift import BASELINE, Drift
from acc_ray.memory.embedders import open_embedder
from acc_ray.memory.entries import fit_to_embed

AT_ONCE, CHARS = 32, 500


@dataclass
class _Watched:
    since: int
    drift: Drift = field(default_factory=Drift)
    founders: int = 0  # the last event that was looked at for the baseline
    places: dict[str, int] = field(default_factory=dict)


class DriftWatch:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._control, self._cursor = journal, journal.control(), journal.head().seq
        self._roles: dict[str, _Watched] = {}
        self._seen = 0

    def look(self) -> dict[str, Reading]:
        """For each agent that has answered since."""
        head, scores = self._journal.head(), dict[str, Reading]()
        if head.seq == self._seen:
            return scores
        if head.control != self._control.version:
            self._control = self._journal.control()
        control, is_behind = self._control, False
        for role in (role for role in map(control.role, control.roles) if role.memory and role.setpoints.max_level):
            since = control.baseline_from(role.name)
            if role.name not in self._roles or self._roles[role.name].since != since:
                self._roles[role.name] = _Watched(since, founders=since)
            watched = self._roles[role.name]
            if watched.drift.has_baseline:
                ended = news.completions(
                    self._journal, role.name, max(self._cursor, watched.founders), head.seq, AT_ONCE, True
                )
            else:
                ended = news.completions(self._journal, role.name, watched.founders, head.seq, BASELINE)
                watched.founders = ended[-1].seq if len(ended) == BASELINE else head.seq
                is_behind |= len(ended) == BASELINE
            scores |= self._score(control, role, watched, ended) if ended else {}
        self._cursor, self._seen = head.seq, 0 if is_behind else head.seq
        return scores

    def _score(
        self, control: Control, role: PinnedRole, watched: _Watched, ended: list[news.Ending]
    ) -> dict[str, Reading]:
        tasks = {task.id: task for task in self._journal.tasks([each.task_id for each in ended])}
        scores: dict[str, Reading] = {}
        with closing(open_embedder(control.index.embedder)) as embedder:
            for seq, task_id, agent, *_ in ended:
                task, place, drift = tasks.get(task_id), control.seqs.get(f"agent.moved/{agent}", 0), watched.drift
                if drift.has_baseline and seq < place:
                    continue
                if watched.places.get(agent) != place:
                    watched.places[agent] = place
                    drift.forgive(agent)
                if task and task.ended and task.ended.source == "model" and not task.request.is_trial:
                    texts = [
                        fit_to_embed(role, about(each))[:CHARS] for each in (task.request.input, task.ended.output)
                    ]
                    drift.see(agent, *embedder.embed(texts))
                answers = scores[agent].answers + 1 if agent in scores else 1
                scores[agent] = Reading(place, drift.score(agent) if drift.has_baseline else None, answers)
        return scores
