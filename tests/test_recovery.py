"""Crashes, doubt and ownership."""

import asyncio
import threading
import time

import pytest
from helpers import ending, journal_in, kinds, sql, told, until, waiting
from shop import BIG

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.errors import Fenced, JournalError, ModelError
from acc_ray.journal import leases
from acc_ray.journal.commit import Write
from acc_ray.journal.journal import Journal
from acc_ray.journal.writer import Writer
from acc_ray.runtime import presence
from acc_ray.testing import ScriptedModel, call

pytestmark = pytest.mark.both_engines


def crash_during_refund(start, model, shop, **options):
    model.will(call("refund", order="A"), "Done.")
    shop.hang, team = True, start(*shop.tools(**options))
    task = team.submit("clerk", "Refund A")
    until(lambda: shop.refunds)
    team.crash()
    shop.hang = False
    return team, task


@pytest.mark.parametrize(("choice", "refunds"), [("done", 1), ("retry", 2)])
def test_an_effect_with_no_outcome_is_repeated_only_if_a_person_says_so(start, model, shop, choice, refunds):
    team, task = crash_during_refund(start, model, shop)
    (decision,) = until(team.decisions)
    assert (decision.kind, decision.tool, len(shop.refunds)) == ("in_doubt", "refund", 1)
    with pytest.raises(acc.BadInput, match="resolve it"):
        team.approve(decision.id)

    team.resolve(decision.id, choice)

    assert task.result(10).output == "Done."
    assert len(shop.refunds) == refunds
    assert len(set(shop.keys)) == 1
    assert team.verify().ok


def test_a_person_can_fail_a_task_in_doubt(start, model, shop):
    team, task = crash_during_refund(start, model, shop)
    team.resolve(until(team.decisions)[0].id, "fail")
    with pytest.raises(acc.TaskError) as caught:
        task.result(10)
    result = caught.value.result
    assert (result.state, result.reason, result.tool_calls[0].status) == ("failed", "in_doubt", "interrupted")


def test_an_idempotent_effect_runs_again_with_the_same_key(start, model, shop):
    _, task = crash_during_refund(start, model, shop, idempotent=True)
    assert task.result(10).output == "Done."
    assert len(shop.keys) == 2
    assert shop.keys[0] == shop.keys[1]


def test_an_effect_that_times_out_is_in_doubt_and_its_owner_is_not_called_dead(start, model, shop):
    model.will(call("refund", order="A"))
    shop.hang = True
    (decision,) = waiting(start(*shop.tools(timeout=0.1))).decisions
    assert (decision.kind, decision.owner_dead, len(shop.refunds)) == ("in_doubt", False, 1)


def test_an_idempotent_effect_that_keeps_timing_out_ends_in_doubt(start, model, shop):
    model.will(call("refund", order="A"))
    shop.hang = True
    assert waiting(start(*shop.tools(timeout=0.05, idempotent=True))).decisions[0].kind == "in_doubt"
    assert shop.keys == [shop.keys[0]] * 3


def test_a_cancel_does_not_hide_an_effect_in_doubt(start, model, shop, monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.ownership.EFFECT_GRACE", 0.1)
    model.will(call("refund", order="A"))
    shop.hang, team = True, start(*shop.tools())
    task = team.submit("clerk", "go")
    until(lambda: shop.refunds)
    task.cancel()
    team.resolve(until(team.decisions)[0].id, "retry")
    until(lambda: task.state == "cancelled")
    assert len(shop.refunds) == 1


def test_a_tool_that_outlasts_the_lease_and_blocks_the_loop_runs_once(start, model, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1)
    monkeypatch.setattr(presence, "LEASE_SECONDS", 1)
    runs = []

    @acc.tool(effect="read")
    async def slow() -> str:
        runs.append(1)
        time.sleep(1.6)
        await asyncio.sleep(1)
        return "done"

    model.will(call("slow"), "ok")
    team = start(slow, replicas=2)
    task = team.submit("clerk", "go")
    assert task.result(10).output == "ok"
    assert runs == [1]
    assert "task.claimed" not in kinds(task)


def test_the_old_owner_of_a_claimed_task_can_write_nothing(start, model, shop, home):
    model.will(call("lookup", key="k"))
    shop.hang, team = True, start(*shop.tools())
    task = team.submit("clerk", "go")
    until(lambda: shop.lookups)
    old = task.events()[0].body.owner
    team.crash()
    until(lambda: "task.claimed" in kinds(task))

    journal = journal_in(home)
    key = journal.vault.key("clerk-1")
    with pytest.raises(Fenced):
        journal.write(key, Write(task.id, [ev.TaskEnded("completed", "done")], owner=old))
    with pytest.raises(Fenced):
        journal.write(key, Write(task.id, [ev.TaskClaimed("a second recoverer", previous=old)]))


def test_resuming_after_each_pause_repeats_nothing_before_it(start, model, shop):
    for order in "AB":
        model.will([call("refund", order=f"small-{order}"), call("refund", order=order, cents=20_000)])
    model.will("Done.")
    team = start(*shop.tools(), rules=[BIG])
    task = team.submit("clerk", "go")
    for _ in "AB":
        until(lambda: task.state == "waiting" and team.decisions())
        team.crash()
        team.approve(team.decisions()[0].id)
    assert task.result(10).output == "Done."
    assert [order for order, _ in shop.refunds] == ["small-A", "A", "small-B", "B"]
    assert len(model.prompts) == 3


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("commit", range(2, 6))
def test_a_task_carries_on_after_a_crash_at_any_commit(start, shop, monkeypatch, commit, lands):
    real, count, stuck = Writer.write, iter(range(1, 99)), threading.Event()

    def write(self, write):
        if next(count) != commit:
            return real(self, write)
        if lands:
            real(self, write).add_done_callback(lambda _: stuck.set())
        else:
            stuck.set()
        return asyncio.Future()

    replies = [call("lookup", key="k"), call("refund", order="A"), "Done."]
    model = ScriptedModel(lambda prompt: replies[sum(m["role"] == "tool" for m in prompt.messages)])
    team = start(*shop.tools(), on=model)
    monkeypatch.setattr(Writer, "write", write)
    task = team.submit("clerk", "go")
    assert stuck.wait(10)
    team.crash()

    until(lambda: task.state == "completed" or team.decisions())
    for decision in team.decisions():
        team.resolve(decision.id, "done" if shop.refunds else "retry")
    assert task.result(10).output == "Done."
    assert shop.refunds == [("A", 100)]
    assert team.verify().ok


def test_a_finished_read_is_journaled_while_the_model_thinks(start, model, shop):
    model.will(call("lookup", key="k"), lambda prompt: asyncio.sleep(60), "Done.")
    team = start(*shop.tools())
    task = team.submit("clerk", "go")
    until(lambda: "tool.finished" in kinds(task))
    team.crash()
    assert task.result(10).output == "Done."
    assert shop.lookups == ["k"]


@pytest.mark.parametrize("error", [ValueError("no such order"), SystemExit("no such order")])
def test_a_tools_error_goes_to_the_model_and_every_ending_has_a_time_and_a_reason(start, model, home, error):
    @acc.tool(effect="write")
    def fragile() -> str:
        raise error

    model.will(call("fragile"), ModelError("gone"))
    result = ending(start(fragile))
    assert "no such order" in told(model)[0]
    assert (result.state, result.reason) == ("failed", "model_error")
    assert sql(home, "SELECT state, reason, ended_at >= created_at FROM tasks") == [("failed", "model_error", 1)]


def test_recovery_outlasts_an_outage_of_the_journal_and_each_task_is_claimed_once(start, shop, monkeypatch):
    model = ScriptedModel(lambda p: "Done." if p.messages[-1]["role"] == "tool" else call("lookup", key="k"))
    shop.hang, team = True, start(*shop.tools(), on=model, replicas=3)
    tasks = [team.submit("clerk", "go") for _ in range(12)]
    until(lambda: len(shop.lookups) == 12)
    real, failures = Journal.commit, []

    def commit(self, key, writes, patient=True):
        if writes[0].task_id and len(failures) < 9:
            failures.append(1)
            raise JournalError("the disk is away")
        return real(self, key, writes)

    monkeypatch.setattr(Journal, "commit", commit)
    team.crash()
    shop.hang = False

    assert [task.result(20).output for task in tasks] == ["Done."] * 12
    assert len(failures) == 9
    assert [kinds(task).count("task.claimed") for task in tasks] == [1] * 12


def test_an_outcome_is_not_lost_to_an_outage_of_the_journal(start, model, shop, monkeypatch):
    real, failures = Journal.commit, []

    def commit(self, key, writes, patient=True):
        if isinstance(writes[0].events[-1], ev.ToolFinished) and len(failures) < 3:
            failures.append(1)
            raise JournalError("the disk is full")
        return real(self, key, writes)

    model.will(call("refund", order="A"), "Done.")
    team = start(*shop.tools())
    monkeypatch.setattr(Journal, "commit", commit)
    assert team.run("clerk", "go").output == "Done."
    assert (len(failures), len(shop.refunds)) == (3, 1)


def test_a_stop_hands_running_tasks_to_the_next_start(start, model, shop):
    model.will(call("lookup", key="k"), "Done.")
    shop.hang, team = True, start(*shop.tools())
    task = team.submit("clerk", "go", id="t-1")
    until(lambda: shop.lookups)
    team.stop(drain=0.1)
    assert task.state == "waiting"
    shop.hang = False
    assert start(*shop.tools()).task("t-1").result(10).output == "Done."


def test_the_same_id_is_the_same_task_and_other_input_is_an_error(start, model):
    model.will("Once.")
    team = start()
    assert team.run("clerk", {"a": 1, "b": 2}, id="t-1").output == "Once."
    assert team.run("clerk", {"b": 2, "a": 1}, id="t-1").output == "Once."
    with pytest.raises(acc.BadInput, match="another input"):
        team.run("clerk", {"a": 2}, id="t-1")
    with pytest.raises(acc.BadInput, match="another principal"):
        team.run("clerk", {"a": 1, "b": 2}, id="t-1", principal="mallory")


def test_a_second_start_of_a_held_collective_names_the_holder(start):
    team = start()
    with pytest.raises(acc.AccError, match=r"held by process \d+"):
        start()
    assert team.status().healthy


def test_a_tool_whose_task_group_fails_is_an_error_and_can_still_time_out(start, model):
    async def fail():
        raise ValueError("a child failed")

    @acc.tool(effect="read", timeout=0.3)
    async def fan_out(hang: bool) -> str:
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(60) if hang else fail())

    model.will(call("fan_out", hang=False), call("fan_out", hang=True), "Sorry.")
    assert start(fan_out).run("clerk", "go", timeout=10).output == "Sorry."
    assert ["ExceptionGroup" in told(model)[0], "no result within" in told(model)[1]] == [True, True]


def test_a_task_that_loses_its_job_to_a_failed_read_is_taken_up_again(start, model, shop, monkeypatch):
    model.will(call("refund", order="A", cents=20_000), "Done.")
    team = start(*shop.tools(), rules=[BIG])
    held, real = waiting(team), Journal.task

    def fail_once(self, task_id):
        monkeypatch.setattr(Journal, "task", real)
        raise JournalError("a bad read")

    monkeypatch.setattr(Journal, "task", fail_once)
    team.approve(held.decisions[0])
    assert held.task.result(10).output == "Done."
    assert kinds(held.task).count("task.claimed") == 2


def test_tasks_that_only_waited_for_the_model_are_not_isolated_by_two_crashes(start):
    model = ScriptedModel(lambda prompt: asyncio.sleep(60))
    team = start(on=model)
    for _ in range(5):
        team.submit("clerk", "go")
    for crashes in (1, 2):
        until(lambda crashes=crashes: len(model.prompts) == 5 * crashes)
        team.crash()
    until(lambda: len(model.prompts) == 15)


def test_an_interrupted_effect_that_may_not_run_again_is_not_said_never_to_have_run(start, model, shop):
    model.will(call("refund", order="A"), "Unsure.")
    shop.hang, team = True, start(*shop.tools(idempotent=True))
    task = team.submit("clerk", "go")
    until(lambda: shop.refunds)
    team.stop_all()
    team.crash()
    team.stop()

    team = start(*shop.tools(idempotent=True), rules=[acc.Rule("freeze", then="deny")])
    team.resume()
    assert "may have taken effect" in team.task(task.id).result(10).tool_calls[0].result


def test_failing_one_doubt_leaves_the_other_to_be_answered(start, model, shop):
    model.will([call("refund", order=order) for order in "AB"])
    shop.hang, team = True, start(*shop.tools(timeout=0.1))
    held = waiting(team)
    team.resolve(held.decisions[0], "fail")
    until(lambda: kinds(held.task).count("task.parked") == 2)
    team.resolve(held.decisions[1], "retry")
    until(lambda: held.task.state == "failed")
    assert len(shop.refunds) == 2
    assert "may have taken effect" in held.task.peek().detail


def test_a_client_whose_mailbox_was_dropped_gets_its_result_from_the_journal(start, model, monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.mailbox.ABANDONED_AFTER", 0)
    model.will(lambda prompt: asyncio.sleep(2.5, "Late."))
    assert start().run("clerk", "go", timeout=10).output == "Late."


def test_a_writer_that_is_stuck_is_named_to_the_operator(start, home, monkeypatch):
    monkeypatch.setattr("acc_ray.journal.engine.PATIENCE", 0.1)
    team = start()
    with journal_in(home).db.transaction(), pytest.raises(JournalError, match="suspended"):
        team.stop_all()
