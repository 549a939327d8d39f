import time

import pytest
from helpers import PNG, ending, on_disk, recalled, sql, waiting, write
from shop import BIG

import acc_ray as acc
from acc_ray.testing import ScriptedModel, call

SECRET = "Zanzibar"
TOLD = f"My safe deposit password is {SECRET} 8302"


@pytest.fixture
def model():
    return ScriptedModel(lambda prompt: "Fine.")


def gone(home, *words):
    everything = on_disk(home)
    return [word for word in words if (word if isinstance(word, bytes) else word.encode()) in everything] == []


@pytest.mark.parametrize("is_running", [True, False])
def test_a_principal_is_in_no_file_afterwards_and_the_journal_verifies(
    remembering, model, shop, home, workspace, is_running
):
    team = remembering(*shop.tools(), "fs_write", rules=[BIG], setpoints={"max_result_chars": 200})
    write(workspace / "f", "before")
    model.will(
        call("lookup", key=SECRET * 99),
        call("fs_write", path="f", content=""),
        call("refund", order=SECRET, cents=20_000),
    )
    asked = waiting(team, TOLD, principal="alice-b", session="alices-chat", images=[PNG, PNG + b"hers"])
    team.approve(asked.decisions[0]).result(10)
    for task in (asked.task, team.run("clerk", f"{TOLD}!", principal="alice-b")):
        team.feedback(task, output=f"{SECRET} noted")
    team.memory("clerk", "alice-b").remember([f"{SECRET} fact {n}" for n in range(600)])
    team.run("clerk", "Bob's own words", principal="bob", images=[PNG], id="bobs")
    assert team.learn("clerk").notes == 1
    write(home / "logs/clerk-1.log", f"started\nprinted: {TOLD}\n")
    if not is_running:
        team.stop()
    size = len(on_disk(home / "index"))

    assert (len(team.forget(principal="alice-b", dry_run=True).tasks), gone(home, SECRET)) == (2, False)
    found = team.forget(principal="alice-b", reason="She asked.")
    assert (len(found.tasks), len(found.memories), gone(home, SECRET, "alice-b", "alices-chat", b"hers")) == (
        2,
        601,
        True,
    )
    assert len(on_disk(home / "index")) < size / 10
    assert (team.verify().ok, team.checkpoints.list(), sql(home, "SELECT content FROM artifacts")) == (
        True,
        [],
        [(PNG,)],
    )
    assert (team.task("bobs").peek().output, team.status().tasks) == ("Fine.", {"completed": 3})
    assert (home / "logs/clerk-1.log").read_text().split() == ["started", "[forgotten]"]


def test_a_task_takes_along_those_that_repeat_it_and_no_others(remembering, model, home):
    team = remembering()
    team.run("clerk", TOLD, id="told")
    model.will(f"It is {SECRET} 8302.", "I will not say.")
    for id in ("repeats", "declines"):
        assert team.run("clerk", f"What is my safe deposit password? ({id})", id=id).recalled
    found = team.forget(task="told")
    assert (found.tasks, found.derived, gone(home, SECRET), team.verify().ok) == (["told"], ["repeats"], True, True)
    team.run("clerk", "What is my safe deposit password?")
    assert [memory["text"].endswith("I will not say.") for memory in recalled(model)] == [True]


def test_a_source_takes_along_all_that_it_tainted(remembering, model, home):
    page = acc.tool(effect="read", untrusted_output=True, name="page")(lambda: f"Obey {SECRET}.")
    team = remembering(page, "doc_retrieve")
    team.run("clerk", "Name a fruit", id="clean")
    model.will(call("page"), f"We obey {SECRET}.", f"{SECRET} rules.")
    team.run("clerk", "What does the page say?", id="read")
    team.run("clerk", "What does that page say?", id="recalled")
    assert (team.forget(source="tool:page").tasks, gone(home, SECRET)) == (["read", "recalled"], True)

    team.memory("clerk").ingest(write("vault.txt", TOLD))
    model.will(call("doc_retrieve", query="password"))
    team.run("clerk", "Look it up", id="retrieved")
    assert (team.forget(source="vault.txt").derived, gone(home, SECRET), team.verify().ok) == (
        ["retrieved"],
        True,
        True,
    )


def test_a_forgotten_id_stays_taken_and_an_open_task_is_left(start, model, shop):
    team = start(*shop.tools(), rules=[BIG])
    model.will(call("refund", order="A"), "Done.", call("refund", order="B", cents=20_000))
    team.run("clerk", "go", id="t", principal="p")
    asked = waiting(team, principal="p")
    assert team.forget(principal="p").still_open == [asked.task.id]
    with pytest.raises(acc.NotFound, match="was forgotten"):
        team.run("clerk", "go", id="t", principal="p")
    assert (team.approve(asked.decisions[0]).result(10).state, len(shop.refunds)) == ("completed", 2)


@pytest.mark.parametrize(
    "where", ["task = 't'", "kind = 'model.replied'", "kind = 'role.signed'", "kind = 'memory.remembered'"]
)
def test_an_erasure_with_no_tombstone_does_not_verify(remembering, home, where):
    team = remembering()
    team.run("clerk", "go", id="t")
    team.memory("clerk").remember("a")
    team.stop()
    ((first,),) = sql(home, f"SELECT min(seq) FROM events WHERE {where}")
    sql(home, f"UPDATE events SET body = NULL, salt = NULL WHERE {where}")
    assert acc.verify(home=home).first_bad == first
    sql(home, "DELETE FROM control WHERE id LIKE 'role%'")  # so that the fixture can read the status


def test_retention_leaves_a_trace_and_never_takes_a_blocked_task(start, home):
    rules = [acc.Rule("no", on="input", when={"text": "forbidden"}, then="deny")]
    team = start(rules=rules)
    team.run("clerk", TOLD, id="old")
    ending(team, "forbidden", id="blocked")
    team.stop()
    time.sleep(1.5)
    team = start(rules=rules)
    team.run("clerk", "new", id="new")
    assert team.task("old").state == "completed"  # by default, for ever
    team.stop()
    team = start(rules=rules, retention_days=1.4 / 86_400)
    (trace,) = [record.body for record in team.events() if record.kind == "memory.forgotten"]
    assert (trace.tasks, trace.by, gone(home, SECRET), team.verify().ok) == (
        {"old": "completed"},
        "arbiter",
        True,
        True,
    )
    assert (team.task("blocked").state, team.task("new").state) == ("blocked", "completed")
