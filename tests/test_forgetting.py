import time

import pytest
from helpers import PNG, ending, on_disk, recalled, sql, waiting, write
from shop import BIG

import acc_ray as acc
from acc_ray.testing import ScriptedModel, call

pytestmark = pytest.mark.both_engines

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


@pytest.mark.parametrize("answer", ["Alice has cancer.", "Sadly, it is cancer that Alice has: Alice cancer", "Cancer."])
def test_a_short_text_is_found_in_a_short_answer(remembering, model, home, answer):
    team = remembering()
    team.memory("clerk").remember("Alice has cancer.", source="crm")
    model.will(answer, "No comment.")
    repeats, saw = (team.run("clerk", f"Is Alice ill{mark}").task_id for mark in "?!")
    found = team.forget(source="crm")
    assert (found.derived, found.only_saw, gone(home, "ancer")) == ([repeats], [saw], True)


def test_nobody_loses_a_task_over_anothers_document(remembering, model):
    team = remembering("doc_retrieve")
    for who in ("alice", "bob"):
        team.memory("clerk", who).ingest(write("report.txt", "The report for 2024."))
    model.will(call("doc_retrieve", query="report"))
    team.run("clerk", "go", principal="bob")
    assert team.forget(principal="alice").derived == []


def test_what_is_made_of_a_task_during_or_beside_the_search_goes_too(remembering, model, home, workspace, monkeypatch):
    team = remembering("fs_write")
    model.will(call("fs_write", path="f", content=SECRET))
    tasks = [team.run("clerk", f"{TOLD}{mark}", principal="p") for mark in ".!"]
    team.feedback({"task_id": task.task_id, "good": True} for task in tasks)
    team.checkpoints.undo(tasks[0].task_id)
    monkeypatch.setattr("acc_ray.client.memory.scrub_logs", lambda *_: team.learn("clerk"))
    team.forget(task=iter(tasks))
    assert (gone(home, SECRET), team.checkpoints.list(), team.verify().ok) == (True, [], True)
    assert team.forget(task=tasks).tasks == []  # it can be run again


def test_a_principal_with_a_source_or_an_id_takes_no_more_than_that(remembering):
    team = remembering()
    for who in "xy":
        for source in ("crm", "mail"):
            team.memory("clerk", who).remember(f"A fact from {source}", source=source)
    team.forget(principal="x", source="crm")
    team.forget(ids=[team.memory("clerk", "y").recall("mail")[0].id])
    assert [[hit.source for hit in team.memory("clerk", who).recall("fact")] for who in "xy"] == [["mail"], ["crm"]]


def test_a_stock_answer_repeats_nobody_and_a_batch_resumes_past_a_forgotten_row(remembering, model):
    team, inputs = remembering(), [f"My card is {state}" for state in ("lost", "gone", "stolen")]
    model.will(*["Thank you for contacting our customer service."] * 3)
    batch = team.map("clerk", inputs, name="b", concurrency=1)
    found = team.forget(task=batch[0])
    assert (found.derived, found.only_saw) == ([], ["b/1", "b/2"])
    assert [result.reason for result in team.map("clerk", inputs, name="b")] == ["forgotten", "done", "done"]


def test_an_older_episode_of_the_same_input_stands_again(remembering):
    team = remembering()
    older, newer = (team.run("clerk", TOLD) for _ in range(2))
    team.index_memory()
    team.forget(task=newer)
    assert [hit.source for hit in team.memory("clerk").recall(TOLD)] == [older.task_id]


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
