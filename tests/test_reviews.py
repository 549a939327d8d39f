"""The critic loop."""

import asyncio

import pytest
from helpers import ending, kinds, recalled, said, until
from hypothesis import given
from hypothesis import strategies as st

import acc_ray as acc
from acc_ray.core.reviews import verdict_in

CLERK, CRITIC = acc.Role("clerk", reviewer="critic"), acc.Role("critic")
AGAIN = {"verdict": "NEEDS_REVISE", "critique": "Name the year."}


def test_work_goes_back_with_the_critique_until_it_passes(cast):
    team = cast(CLERK, CRITIC, clerk=["Long ago.", "In 1814."], critic=[AGAIN, "GOOD: it does."])
    task = team.submit("clerk", "When?")
    assert ("".join(task.stream()), [review.verdict for review in task.peek().reviews]) == (
        "In 1814.",
        ["NEEDS_REVISE", "GOOD"],
    )
    assert "Name the year." in said(team.scripts["clerk"].prompts[1])
    assert said(team.scripts["critic"].prompts[1]).startswith("Task:\nWhen?\n\nAnswer:\nIn 1814.")
    assert (task.peek().usage.steps, team.verify().ok) == (4, True)


@pytest.mark.parametrize(
    ("verdicts", "reason", "drafts"),
    [
        ([AGAIN] * 5, "review", 5),
        ([{"verdict": "partial"}] * 5, "review", 5),
        (["BAD"], "review", 1),
        (["Good question, but no."], "unreviewed", 1),
        (["GOOD? No."], "unreviewed", 1),
        (["Bad."], "review", 1),
        ([], "unreviewed", 1),
    ],
)
def test_work_that_never_passed_is_no_success_and_can_be_retried(cast, verdicts, reason, drafts):
    team = cast(CLERK.but(max_iterations=5), CRITIC, critic=verdicts)
    result = ending(team, id="t")
    assert (result.state, result.reason, len(team.scripts["clerk"].prompts)) == ("failed", reason, drafts)
    team.scripts["critic"].will("GOOD")
    assert team.task("t").retry().result(10).reviews[-1].verdict == "GOOD"


def test_a_verdict_is_for_the_answer_that_the_reviewer_saw_also_after_a_crash(cast):
    team = cast(CLERK, CRITIC, clerk=["First.", "Second."], critic=[lambda prompt: asyncio.sleep(100), "GOOD"])
    task = team.submit("clerk", "go")
    until(lambda: team.scripts["critic"].prompts)
    team.crash()
    assert (task.result(10).output, kinds(task).count("output.reviewed")) == ("First.", 1)


def test_a_step_names_its_reviewer_and_a_failed_review_stops_its_dependants(cast):
    team = cast(acc.Role("clerk"), CRITIC, critic=[AGAIN, AGAIN])
    draft = acc.Step("draft", role="clerk", task_description="Write.", reviewer="critic", max_iterations=2)
    with pytest.raises(acc.TaskError, match=r"did not pass review. Verdict 2 was NEEDS_REVISE. Name the year"):
        team.run_plan(acc.Plan([draft, acc.Step("send", role="clerk", depends_on=["draft"])]))
    assert len(team.scripts["clerk"].prompts) == 2


def test_a_steps_own_verdict_counts_as_in_acc_and_a_plain_tasks_does_not(cast):
    team = cast(CRITIC, critic=[AGAIN, {"verdict": "GOOD"}, AGAIN, AGAIN])
    plan = {"steps": [{"step_id": "check", "role": "critic", "task_description": "Check.", "max_iterations": 2}]}
    assert team.run_plan(plan).output == '{"verdict":"GOOD"}'
    assert team.run("critic", "Check.").state == "completed"
    del plan["steps"][0]["max_iterations"]
    with pytest.raises(acc.TaskError, match=r"did not pass review"):
        team.run_plan(plan)


def test_two_roles_do_not_review_each_other_for_ever(cast):
    assert ending(cast(CLERK, CRITIC.but(reviewer="clerk"))).reason == "unreviewed"


def test_verdicts_are_outcomes_for_the_memory(cast, embedder):
    team = cast(
        CLERK.but(memory=True),
        CRITIC,
        critic=[AGAIN, "GOOD"] * 2 + ["GOOD"],
        clerk=["Long ago.", "1814"] * 2 + ["1814"],
    )
    team.run("clerk", "When did Norway get its constitution?")
    team.run("clerk", "When was the Norwegian constitution signed?")
    assert team.learn("clerk").notes == 1
    team.run("clerk", "How old is the constitution of Norway?")
    shown = {memory["kind"]: memory["text"] for memory in recalled(team.scripts["clerk"])}
    assert "confirmed by its reviewer: 1814\nSent back for: Name the year." in shown["episode"]
    assert "Reviewers said: Name the year." in shown["note"]


@given(
    st.text()
    | st.dictionaries(st.sampled_from(["verdict", "critique"]), st.none() | st.text() | st.lists(st.integers()))
)
def test_only_the_word_good_passes(output):
    assert (verdict_in(output, in_words=True) or [None])[0] != "GOOD" or "GOOD" in str(output).upper()
