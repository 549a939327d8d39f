"""Schedules, objectives and proposals."""

import json
import time
from datetime import UTC, datetime

import pytest
from helpers import cli, on_disk, said, until, waiting

import acc_ray as acc
from acc_ray.client.standing import on_cron
from acc_ray.core.keys import ARBITER
from acc_ray.core.standing import next_time

CLERK = acc.Role("clerk")
EACH_SECOND = "* * * * * *"


def test_a_schedule_wakes_its_agent_for_each_run_until_it_is_paused_or_removed(cast):
    team = cast(CLERK.but(idle_timeout_s=0.1))
    tick = team.schedule("tick", EACH_SECOND, "clerk", "Tick.", principal="alice")
    until(lambda: tick.status().runs >= 2)
    tick.pause()
    until(lambda: tick.peek().reason == "paused")
    count = len(tick.runs())
    time.sleep(1.5)
    assert [run.output for run in tick.runs()] == ["Tick."] * count
    tick.resume()
    until(lambda: tick.status().runs > count)
    tick.cancel()
    assert (tick.state, team.schedules(), team.verify().ok) == ("cancelled", {}, True)


def test_the_runs_that_were_missed_while_down_happen_once(cast):
    team = cast(CLERK)
    tick = team.schedule("tick", EACH_SECOND, "clerk", "Tick.")
    until(lambda: tick.status().runs)
    team.stop()
    time.sleep(4)
    before, began, tick = tick.status().runs, time.time(), cast(CLERK).schedules()["tick"]
    until(lambda: tick.status().runs > before)
    made_up, following = [record.body for record in tick.events() if record.kind == "run.due"][before : before + 2]
    assert made_up.at < began - 2 < began < following.at


def test_a_schedule_given_again_stays_and_given_otherwise_is_replaced(cast):
    team = cast(CLERK)
    first = team.schedule("daily", "@daily", "clerk", "Go.")
    assert team.schedule("daily", "0 0 * * *", "clerk", "Go.").id == first.id
    second = team.schedule("daily", "@daily", acc.Plan([acc.Step("a", role="clerk", for_each="input")]), ["x", "y"])
    until(lambda: first.state == "cancelled")
    assert (team.schedules()["daily"].id, second.run_once().result(10).output) == (second.id, ["x", "y"])


def test_a_schedule_keeps_its_local_hour_when_the_clocks_change():
    oslo, after = on_cron("s", "0 7 * * *", "Europe/Oslo"), datetime(2027, 3, 27, 12, tzinfo=UTC).timestamp()
    assert datetime.fromtimestamp(next_time(oslo, after), UTC) == datetime(2027, 3, 28, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    "given", [("61 * * * *", "UTC"), ("0 0 31 2 *", "UTC"), ("daily", "UTC"), ("* * * * *", "Oslo")]
)
def test_a_bad_time_is_refused(given):
    with pytest.raises(acc.BadInput, match="is no "):
        on_cron("s", *given)


def test_an_objective_is_pursued_in_one_session_until_it_is_met(cast):
    team = cast(CLERK, clerk=["Half way.", "I have not finished, so I will not say [DONE].", "All tidy. [DONE]"])
    result = team.objective("Tidy up.", role="clerk", every=0.05).result(20)
    assert (result.output, result.usage.steps) == ("All tidy. [DONE]", 3)
    assert team.forget(task=f"{result.task_id}/3").derived == [result.task_id]
    assert "Half way." in str(team.scripts["clerk"].prompts[-1].messages)


def test_an_objective_ends_with_its_budget_also_across_a_crash(cast):
    team = cast(CLERK, clerk=lambda prompt: "Not yet.")
    goal = team.objective("Never.", name="n", role="clerk", every=0.05, budget=acc.Budget(steps=4))
    until(lambda: goal.status().runs)
    team.crash()
    with pytest.raises(acc.TaskError, match="B-tree") as spent:
        goal.result(20)
    assert (spent.value.result.usage.steps, team.objectives()["n"].status().state) == (4, "blocked")


def test_the_commands_steer_standing_work(cast, home):
    team, where = cast(CLERK), ("--home", home)
    assert "next at" in cli("schedule", "add", "morning", "0 7 * * 1-5", "clerk", "Report.", *where).stdout
    assert cli("schedule", "run-once", "morning", *where).stdout == "Report.\n"
    assert "Did you mean 'morning'" in cli("schedule", "remove", "mornin", *where, code=2).stderr
    cli("schedule", "remove", "morning", *where)
    assert json.loads(cli("schedule", "list", "--json", *where).stdout) == []
    team.scripts["clerk"].will("Begun.")
    cli("objective", "new", "Tidy up.", "--name", "tidy", "--role", "clerk", "--steps", 5, *where)
    until(lambda: team.objectives()["tidy"].status().runs)
    cli("objective", "pause", "tidy", *where)
    assert "paused" in cli("objective", "list", *where).stdout
    assert "Begun." in cli("objective", "show", "tidy", *where).stdout
    assert "cancelled" in cli("objective", "cancel", "tidy", *where).stdout


def test_a_proposal_to_spawn_is_a_decision_and_outlasts_a_restart(cast):
    roles = CLERK.but(proposes=True), acc.Role("worker")
    team = cast(*roles, clerk=["[PROPOSE_SPAWN:worker::the queue is long]", said])
    stuck = waiting(team)
    (decision,) = stuck.decisions
    assert (decision.args, team.scripts["clerk"].prompts[0].tools) == (
        {"role": "worker", "reason": "the queue is long"},
        (),
    )
    with pytest.raises(acc.AccError, match="no person has approved"):
        team._channel.loop.block(team._crew().call(ARBITER, "amend", stuck.task.id, decision.tool, decision.args))
    assert "one more agent" in team.approve(decision).result(10).output
    until(lambda: team.agents()[-1].id == "worker-2" and team.agents()[-1].pid)
    team.stop()
    team = cast(*roles)
    assert (len(team.agents()), team.verify().ok) == (3, True)
    team.stop()
    assert len(cast(roles[0], roles[1].but(purpose="Changed in its file.")).agents()) == 2


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_a_role_changes_only_if_a_person_approves(cast, answer):
    team = cast(
        CLERK.but(proposes=True),
        acc.Role("worker"),
        clerk=["[PROPOSE_ROLE_UPDATE:worker:purpose=Be brief.:too wordy]", said],
    )
    getattr(team, answer)(waiting(team).decisions[0]).result(10)
    team.run("worker", "go")
    assert ("Be brief." in team.scripts["worker"].prompts[-1].messages[0]["content"]) == (answer == "approve")


def test_a_proposal_can_widen_nothing(cast):
    team = cast(
        CLERK.but(proposes=True),
        clerk=["[PROPOSE_ROLE_UPDATE:clerk:mode=AUTO;tools=shell_exec:why]", "[PROPOSE_SPAWN:nobody::why]", "Sorry."],
    )
    assert [each.status for each in team.run("clerk", "go").skipped_calls] == ["invalid", "invalid"]


def test_a_proposed_text_keeps_its_punctuation(cast):
    marker = "[PROPOSE_ROLE_UPDATE:clerk:instructions=Cite as [1]; note: be brief:reason: users asked]"
    args = waiting(cast(CLERK.but(proposes=True), clerk=[marker])).decisions[0].args
    assert (args["instructions"], args["reason"]) == ("Cite as [1]; note: be brief", "reason: users asked")


def test_an_objective_whose_runs_all_fail_ends_and_is_forgotten_with_them(cast, home):
    team = cast(CLERK, clerk=[])
    goal = team.objective("Find Zebediah.", role="clerk", every=0.01, budget=acc.Budget(steps=3))
    until(lambda: goal.state == "blocked")
    assert (len(team.forget(task=goal).tasks), b"Zebediah" in on_disk(home)) == (4, False)
