"""A model that answers validly only when it is shown the right advice."""

import asyncio

import pytest
from helpers import ending, kinds, on_disk, said, until

import acc_ray as acc
from acc_ray.testing import ScriptedModel, call

INPUT, SCHEMA = "convert the invoice total to cents", {"type": "integer"}
ADVICE = {"polite": "Be polite.", "brief": "Be brief.", "digits": "Write digits only."}


def only_with_advice(prompt):
    return "1250" if ADVICE["digits"] in str(prompt.messages) else "twelve fifty"


@pytest.fixture
def proven(start):
    def proven(*tools, reply=only_with_advice, encounters=25, setpoints=None, **role):
        team = start(
            *tools, on=ScriptedModel(reply), output=SCHEMA, setpoints={"genomes_top_k": 0} | (setpoints or {}), **role
        )
        team.drive.add(*(acc.Genome.of(id, text, about=INPUT) for id, text in ADVICE.items()))
        for number in range(encounters):
            with team.drive.harness("earlier", INPUT, k=3) as harness:
                harness.record(number < 19)
        return team

    return proven


def stars(team):
    return {each.id: each.stars for each in team.drive.entries()}


@pytest.mark.both_engines
def test_the_task_recovers_and_the_useless_genomes_lose_standing(proven):
    team = proven()
    assert stars(team) == {"polite": 3, "brief": 3, "digits": 3}
    result = team.run("clerk", INPUT, id="t")
    assert (result.output, result.usage.steps, "Healed by t/repair" in result.detail) == (1250, 3 + 3 + 3 + 1, True)
    until(lambda: stars(team) == {"polite": 2, "brief": 2, "digits": 3})
    assert (team.run("clerk", INPUT).usage.steps, team.verify(policy=True).ok) == (3 + 1, True)


@pytest.mark.parametrize("lacking", [{"encounters": 24}, {"setpoints": {"max_healers": 0}}, {"budget": {"steps": 3}}])
def test_healing_takes_three_stars_and_some_budget(proven, lacking):
    team = proven(**lacking)
    assert ending(team, INPUT, id="t").reason == "invalid_output"
    assert "task.healing" not in kinds(team.task("t"))


def test_repairs_that_all_fail_stay_within_the_budget_and_leave_the_first_reason(proven):
    result = ending(proven(reply=lambda _: "words", budget={"steps": 7}), INPUT)
    assert (result.reason, result.usage.steps, "3 repairs" in result.detail) == ("invalid_output", 6, True)


@pytest.mark.parametrize("acts_if", ["", "genome"], ids=["the task", "a repair"])
def test_an_effect_is_never_repeated(proven, shop, acts_if):
    def reply(prompt):
        is_first = not any(message["role"] == "tool" for message in prompt.messages)
        return call("refund", order="A") if is_first and acts_if in str(prompt.messages) else "words"

    assert ending(proven(*shop.tools(), reply=reply), INPUT).reason == "invalid_output"
    assert len(shop.refunds) == 1


def test_no_repair_gets_an_answer_past_a_rule(proven):
    rule = acc.Rule("no-1250", on="output", when={"text": {"contains": "1250"}}, then="deny")
    result = ending(proven(rules=[rule]), INPUT)
    assert (result.output, "3 repairs" in result.detail) == (None, True)


@pytest.mark.parametrize("cancel", [False, True])
def test_healing_goes_on_after_a_crash_or_ends_at_a_cancel(proven, cancel):
    stuck = []

    async def reply(prompt):
        if "genome" in str(prompt.messages) and len(stuck) < 3:
            stuck.append(prompt)
            await asyncio.sleep(1000)
        return only_with_advice(prompt)

    task = (team := proven(reply=reply)).submit("clerk", INPUT)
    until(lambda: len(stuck) == 3)
    task.cancel() if cancel else team.crash()
    until(lambda: task.state == ("cancelled" if cancel else "completed"))
    assert (kinds(task).count("task.healing"), team._journal.open_ids()) == (1, [])


def test_a_retry_goes_on_in_the_repair_that_has_acted(proven, shop):
    mended = []

    def reply(prompt):
        if "genome" in str(prompt.messages) and not any(message["role"] == "tool" for message in prompt.messages):
            return call("refund", order="A")
        return "1250" if mended else "words"

    team = proven(*shop.tools(), reply=reply)
    before = ending(team, INPUT, id="t").usage.steps
    mended.append(True)
    result = team.task("t").retry().result(10)
    assert (result.output, result.usage.steps, len(shop.refunds), "refund" in result.detail) == (
        1250,
        before + 1,
        1,
        True,
    )


def test_a_repair_reads_its_session_and_keeps_no_copy_of_it(proven, home):
    def reply(prompt):
        return (
            "1250"
            if "ZEBRA77" in said(prompt) or ("ZEBRA77" in str(prompt.messages) and only_with_advice(prompt) == "1250")
            else "words"
        )

    chat = (team := proven(reply=reply)).session("clerk")
    first = chat.run("my pin is ZEBRA77")
    assert "Healed" in chat.run(INPUT).detail
    team.forget(task=first)
    assert b"ZEBRA77" not in on_disk(home)
