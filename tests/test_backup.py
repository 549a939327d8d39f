"""A backup of a live collective, and what its restore must not do again."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import cli, said, stop_and_replay, until, waiting, write
from shop import BIG, refunder
from world import EXPERT

import acc_ray as acc
from acc_ray.testing import ScriptedModel, call


@pytest.fixture(autouse=True)
def passphrase(monkeypatch, apart_from_the_user):
    monkeypatch.setenv("ACC_BACKUP_PASSPHRASE", "correct horse battery")


@pytest.fixture
def restored(shop, tmp_path, request):
    def restored(model=refunder, **role):
        assert acc.restore("b.accbak", home=tmp_path / "new").ok
        clerk = acc.Role("clerk", tools=shop.tools(), memory=False, **role)
        team = acc.testing.start([clerk], ScriptedModel(model), home=tmp_path / "new")
        request.addfinalizer(lambda: stop_and_replay(team))
        return team

    return restored


@pytest.mark.own_engine
def test_a_backup_under_load_restores_verifies_resumes_and_repeats_no_effect(start, shop, restored):
    async def slowly(prompt):
        await asyncio.sleep(0.05)
        return refunder(prompt)

    team = start(*shop.tools(), on=ScriptedModel(slowly), max_parallel_tasks=4)
    tasks = [team.submit("clerk", {"order": f"{n}"}, id=f"{n}") for n in range(60)]
    until(lambda: len(shop.refunds) > 8)
    team.backup("b.accbak")
    until(lambda: len(shop.refunds) > 40)
    team.stop(drain=0)

    new, done = restored(), {order for order, _ in shop.refunds}
    answers = Counter()
    while new._journal.open_ids():
        for each in new.decisions():
            answers[answer := "done" if each.args["order"] in done else "retry"] += 1
            new.resolve(each, answer)
        time.sleep(0.05)
    assert answers["done"] and sorted(order for order, _ in shop.refunds) == sorted(task.id for task in tasks)
    assert new.run("clerk", {"order": "new"}).output == "Done."
    assert (new.status().tasks, new.verify(policy=True).ok) == ({"completed": 61}, True)


@pytest.mark.own_engine
def test_an_approval_a_batch_and_a_schedule_from_before_do_not_act_unasked(start, shop, restored, monkeypatch):
    team = start(*shop.tools(), on=ScriptedModel(refunder), rules=[BIG])
    asked = waiting(team, {"order": "approved", "cents": 20_000})
    team.map("clerk", [{"order": "row 1"}], name="b")
    monkeypatch.setattr(
        "acc_ray.runtime.standing_step.next_time", lambda _, after: after + (2 if shop.refunds[1:] == [] else 1e6)
    )
    team.schedule("s", "@daily", "clerk", {"order": "scheduled"})
    team.stop_all()
    team.approve(asked.decisions[0])
    team.backup("b.accbak")
    team.stop()

    (new := restored(rules=[BIG])).resume()
    new.map("clerk", [{"order": "row 1"}, {"order": "row 2"}], name="b")
    until(lambda: len(new.decisions()) == 3)
    assert ({each.kind for each in new.decisions()}, len(shop.refunds)) == ({"in_doubt"}, 1)


@pytest.mark.own_engine
def test_a_restored_schedule_reuses_only_the_key_of_the_run_in_doubt(start, tmp_path, monkeypatch):
    @acc.tool(effect="read")
    def pay(context: acc.Context) -> str:
        """Pay."""
        return keys.append(context.idempotency_key) or "Paid."

    def paying(prompt):
        return "Done." if prompt.messages[-1]["role"] == "tool" else call("pay")

    monkeypatch.setattr("acc_ray.runtime.standing_step.next_time", lambda _, after: time.time() + 0.2)
    keys, team = [], start(pay, on=ScriptedModel(paying))
    team.stop_all()
    team.schedule("s", "@daily", "clerk", "go")
    team.backup("b.accbak")
    team.resume()
    until(lambda: len(keys) >= 3)
    team.stop()
    before, keys[:] = [*keys], []
    acc.restore("b.accbak", home=tmp_path / "new")
    clerk = acc.Role("clerk", tools=[pay], memory=False)
    with acc.testing.start([clerk], ScriptedModel(paying), home=tmp_path / "new") as new:
        new.resume()
        until(lambda: len(keys) >= 3)
    assert {*keys} & {*before} == {before[0]}


@pytest.mark.own_engine
def test_a_peer_that_asks_again_after_a_restore_has_no_effect_unasked(world, shop, tmp_path, monkeypatch):
    monkeypatch.setattr("acc_ray.bridge.freshness.LIFETIME", 1)
    expert, script = EXPERT.but(tools=shop.tools(), mode="AUTO"), [call("refund", order="A"), said]
    hub, edge = world.pair(expert=expert, experts=script)
    hub.backup("b.accbak")
    task = edge.submit("hub/expert", "go")
    (asked,) = until(hub.decisions)
    world.lose = lambda to: to == "edge"
    hub.approve(asked)
    until(lambda: shop.refunds)
    hub.stop()
    acc.restore("b.accbak", home=tmp_path / "new")
    world.lose = lambda to: False
    new = world.start("hub", expert, home="new", expert=script)
    new.approve(*until(new.decisions))
    new.resolve(*until(new.decisions), "done")
    assert (task.result(20).state, len(shop.refunds)) == ("completed", 1)


@pytest.mark.own_engine
def test_it_is_encrypted_and_a_wrong_or_damaged_one_restores_nothing(start, model, home, tmp_path):
    team, new = start(), tmp_path / "new"
    team.rotate_key("operator")
    model.will("ok")
    team.run("clerk", "a private matter")
    team.backup("b.accbak")
    whole = Path("b.accbak").read_bytes()
    assert not any(each in whole for each in (b"private", (home / "keys/arbiter.key").read_bytes()))
    with pytest.raises(acc.BadInput, match="passphrase is wrong"):
        acc.restore("b.accbak", home=new, passphrase="another one entirely")
    for damaged in (whole[:-30], whole[:-200] + bytes(1) + whole[-200:]):
        with pytest.raises(acc.BadInput, match="damaged or cut short"):
            acc.restore(write("c.accbak", damaged), home=new)
    assert not [*new.glob("keys/*"), *new.glob("seal*")]
    with pytest.raises(acc.BadInput, match="holds a collective"):
        acc.restore("b.accbak", home=home)
    with pytest.raises(acc.BadInput, match="is no backup"):
        team.backup(write("notes.txt", "mine"))
    assert acc.restore("b.accbak", home=new).ok


@pytest.mark.own_engine
def test_the_commands_move_a_collective_to_postgresql_and_back(start, model, home, database, monkeypatch):
    model.will("ok")
    start().run("clerk", "go")
    cli("backup", "b.accbak", "--home", home)
    acc.restore("b.accbak", home="pg", journal=database)
    acc.connect(home="pg", attach=False).backup("c.accbak")
    assert "verifies" in cli("restore", "c.accbak", "--home", "last").stdout
    assert json.loads(cli("status", "--home", "last", "--json", code=1).stdout)["tasks"] == {"completed": 1}
