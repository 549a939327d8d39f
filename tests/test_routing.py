"""Which role, and which of its agents, gets a task, and when an agent has a process."""

import asyncio
import time

import pytest
from helpers import said, until

import acc_ray as acc

CARDS = acc.Role("cards", purpose="You help with bank cards, payments and transfers.", task_types=["BANK", "support"])
HOTEL = acc.Role("hotel", purpose="You book hotel rooms and answer guests' questions.", task_types=["support"])


def states(team):
    return [agent.state for agent in team.agents()]


def owner(task):
    bodies = [record.body for record in task.events() if record.kind in ("task.accepted", "task.claimed")]
    return bodies[-1].owner.partition("/")[0]


def test_auto_goes_by_task_type_and_then_by_meaning(cast, embedder):
    team = cast(CARDS, HOTEL)
    assert team.run("auto", "A double room, please", task_type="bank", id="t").role == "cards"
    assert team.run("auto", "A double room, please", id="t").role == "cards"
    assert team.run("auto", "A double room, please", task_type="support").role == "hotel"
    assert [each.role for each in team.map("auto", ["My card was declined", "Is breakfast included in my stay?"])] == [
        "cards",
        "hotel",
    ]
    team.run_plan({"steps": [{"step_id": "a", "task_description": "Reserve a suite"}]}, id="p")
    assert team.task("p/a").peek().role == "hotel"


def test_auto_says_when_no_role_fits(cast, embedder):
    team = cast(CARDS, HOTEL)
    with pytest.raises(acc.NoRoleFits, match=r"No role fits.*Did you mean 'BANK'"):
        team.run("auto", "Why is the sky blue?", task_type="bnak")
    assert team.status().tasks == {}


def test_a_role_called_auto_is_just_that(cast):
    assert cast(acc.Role("auto"), CARDS).run("auto", "My card is gone").role == "auto"


@pytest.mark.parametrize("attach", [True, False])
def test_replicas_share_the_load(cast, home, attach):
    team = cast(CARDS.but(replicas=2), cards=lambda prompt: asyncio.sleep(100))
    client = team if attach else acc.connect(home=home, attach=False)
    for _ in range(20):
        client.submit("cards", "go")
    until(lambda: sum(agent.tasks for agent in team.agents()) == 20)
    assert min(agent.tasks for agent in team.agents()) >= 7


def test_a_full_queue_pushes_back(cast):
    held = [True]

    async def slow(prompt):
        while held:
            await asyncio.sleep(0.01)
        return said(prompt)

    team = cast(CARDS.but(max_parallel_tasks=1, setpoints=acc.Setpoints(max_queued=2)), cards=slow)
    tasks = [team.submit("cards", "go", id=f"t{number}") for number in range(3)]
    with pytest.raises(acc.QueueFull, match=r"full, with 2 tasks.*max_queued"):
        team.submit("cards", "go")
    assert (team.submit("cards", "go", id="t2").id, sum(team.status().tasks.values())) == ("t2", 3)
    held.clear()
    assert team.map("cards", ["go"] * 12).summary() == "12 completed"
    assert [task.result(10).output for task in tasks] == ["go"] * 3


def test_an_idle_agent_sleeps_and_comes_back_with_its_identity_and_memory(cast, embedder):
    team = cast(CARDS.but(memory=True, idle_timeout_s=0.2))
    (before,), _ = team.agents(), team.run("cards", "A cash machine swallowed my card")
    until(lambda: states(team) == ["asleep"])
    assert (team.status().healthy, team.agents()[0].pid) == (True, None)
    assert len(team.run("cards", "An ATM kept my card", timeout=10).recalled) == 1
    assert (team.agents()[0].public_key, team.verify().ok) == (before.public_key, True)


def test_replicas_scale_between_the_minimum_and_the_maximum(cast):
    role = CARDS.but(replicas=3, min_replicas=1, max_parallel_tasks=2, idle_timeout_s=0.2)
    team = cast(role, cards=lambda prompt: asyncio.sleep(0.5, "ok"))
    until(lambda: states(team) == ["idle", "asleep", "asleep"])
    batch = team.map("cards", ["go"] * 12)
    assert {owner(team.task(result.task_id)) for result in batch} == {"cards-1", "cards-2", "cards-3"}
    until(lambda: states(team) == ["idle", "asleep", "asleep"])
    time.sleep(0.7)
    assert states(team) == ["idle", "asleep", "asleep"]


def test_a_large_collective_starts_asleep_and_a_child_wakes_its_role(cast):
    roles = [acc.Role(f"r{number}") for number in range(1, 20)]
    team = cast(acc.Role("first", delegates=["r7"]), *roles, first=["[ROUTE:r7:why]"])
    assert {*states(team)} == {"asleep"}
    assert team.run("first", "go", timeout=10).output == "go"
    assert [agent.id for agent in team.agents() if agent.pid] == ["first-1", "r7-1"]
