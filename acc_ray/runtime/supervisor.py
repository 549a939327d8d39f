"""The arbiter's watch over agents: it scores each from the journal, and moves it up and down the ladder."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from acc_ray.core import events as ev
from acc_ray.core import ladder
from acc_ray.core.control import Control
from acc_ray.core.keys import ARBITER, is_signed
from acc_ray.governance import rogue
from acc_ray.governance.changes import change, moving
from acc_ray.governance.proposals import RETIRE_AGENT, propose, withdraw_outdated
from acc_ray.journal import chain, news
from acc_ray.journal.journal import Journal

SIGNATURES_AT_ONCE = 16
log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.conduct: dict[str, rogue.Conduct] = defaultdict(rogue.Conduct)
        self._refused: set[str] = set()  # open tasks
        self._published: dict[str, rogue.Score] | None = None

    def drifted(self, readings: Mapping[str, rogue.Reading]) -> None:
        for agent, reading in readings.items():
            self.conduct[agent].read(reading)

    def look(self, control: Control, after: int, until: int, ended: Sequence[news.Ending]) -> None:
        agents = [agent for name in control.roles for agent in control.role(name).agent_ids]
        for agent in agents:
            if self.conduct[agent].since != (since := control.seqs.get(f"agent.moved/{agent}", 0)):
                self.conduct[agent] = rogue.Conduct(since, drift=self.conduct[agent].drift and 0)
            if not control.role(agent.rpartition("-")[0]).memory:
                self.conduct[agent].drift = None
        if control.places and control.version > after:
            withdraw_outdated(self._journal, control)
        self._read_conduct(control, after, until, ended)
        self._check_signatures(control, after, until)
        scores = {agent: self.conduct[agent].score(control.broken_by(agent)) for agent in agents}
        for agent, score in scores.items():
            if score.parts or agent in control.places:
                self._judge(control, agent, score)
        if (scores := {agent: score for agent, score in scores.items() if score != rogue.Score()}) != self._published:
            self._journal.db.write_file(rogue.SCORES, msgspec.json.encode(scores))
            self._published = scores

    def _read_conduct(self, control: Control, after: int, until: int, ended: Sequence[news.Ending]) -> None:
        """Only a task in which something was refused is read whole."""
        self._refused.update(news.refusals(self._journal, after, until))
        troubled = {
            each.task_id for each in ended if each.task_id in self._refused or each.reason in rogue.FAULTY_ENDINGS
        }
        self._refused -= troubled
        faults = {task.id: rogue.fault_in(task) for task in self._journal.tasks([*troubled])}
        for each in (each for each in ended if control.has_agent(each.agent) and not control.broken_by(each.agent)):
            conduct, fault = self.conduct[each.agent], faults.get(each.task_id)
            if each.seq > conduct.since and (fault or each.state == "completed"):  # an outage says nothing of the agent
                conduct.saw(fault)

    def _check_signatures(self, control: Control, after: int, until: int) -> None:
        """Under load, only the newest. `acc verify` checks them all."""
        for seq, writer, link, signature in news.signatures(self._journal, after, until, SIGNATURES_AT_ONCE):
            if not any(is_signed(key, chain.commit_message(link), signature) for key in control.keys_of(writer)):
                log.error("Event %d is not signed by %s.", seq, writer)
                if control.has_agent(writer):
                    why = f"Event {seq} bears its name and not its signature."
                    change(self._journal, lambda now: _isolating(now, writer, why))  # noqa: B023

    def _judge(self, control: Control, agent: str, score: rogue.Score) -> None:
        place, limits = control.place_of(agent), control.role(agent.rpartition("-")[0]).setpoints
        if place.isolated or (place.level and time.time() - place.at < limits.ladder_dwell_s):
            return
        alarms = {part.sign for part in score.parts if part.value >= 1}
        highest = min(
            limits.max_level, max((rogue.HIGHEST_FOR.get(sign, ladder.RETIRED) for sign in alarms), default=0)
        )
        if alarms and place.level < highest:
            is_last = place.level == ladder.CLEARED and place.generation >= limits.max_generation
            if place.level == ladder.REPROGRAMMED or is_last:
                summary = f"{agent} is at level {place.level}, and no better. {score} Retire it, for a successor?"
                propose(self._journal, RETIRE_AGENT, {"agent": agent, "since": place.at}, summary, [agent, place.at])
            else:
                self._move(place, place.level + 1, str(score))
        elif place.level and self.conduct[agent].has_recovered and _is_calm(place, score):
            self._move(place, place.level - 1, f"It did {self.conduct[agent].sound} tasks with a calm score.")

    def _move(self, place: ev.AgentMoved, level: int, why: str) -> None:
        def unless_moved(control: Control) -> list[ev.Event]:
            is_same = control.has_agent(place.agent) and control.place_of(place.agent) == place
            return moving(self._journal, control, place.agent, level, ARBITER, why) if is_same else []

        change(self._journal, unless_moved)


def _is_calm(place: ev.AgentMoved, score: rogue.Score) -> bool:
    """As far as this level goes: a sign that could not have brought it here does not keep it here."""
    return all(
        rogue.HIGHEST_FOR.get(part.sign, ladder.RETIRED) < place.level for part in score.parts if part.sign != "freezes"
    )


def _isolating(control: Control, agent: str, why: str) -> list[ev.Event]:
    place = control.place_of(agent)
    return [] if place.isolated else [replace(place, isolated=True, by=ARBITER, reason=why)]
