"""Rogue detection and the ladder, with the arbiter at work."""

import random
from collections import Counter

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from helpers import cli, journal_in, said, until, waiting
from shop import BIG

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.keys import Key
from acc_ray.core.ladder import NUDGE
from acc_ray.governance.rogue import Heartbeats
from acc_ray.journal.commit import Write
from acc_ray.journal.leases import Leases
from acc_ray.memory.drift import Drift
from acc_ray.memory.embedders import MiniLm
from acc_ray.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("quick_arbiter")
EAGER = acc.Setpoints(ladder_dwell_s=0)


@acc.tool(effect="read")
def look() -> str:
    return "nothing"


class Moody:
    """It calls one tool for ever while it is ill."""

    def __init__(self):
        self.is_ill, self.model = False, ScriptedModel(lambda prompt: call("look") if self.is_ill else "Fine.")


def work_until(team, condition, input="hi"):
    return until(lambda: condition() or not team.map("clerk", [input] * 4), 60)


def moves(team):
    return [record.body for record in team.events() if record.kind == "agent.moved"]


def test_an_agent_climbs_keeps_its_identity_and_memory_and_comes_down_when_its_model_recovers(remembering):
    moody = Moody()
    team = remembering(look, on=moody.model, setpoints=EAGER)
    team.memory("clerk").remember(["The shop opens at nine."])
    (before,), moody.is_ill = team.agents(), True
    (asked,) = work_until(team, team.decisions)
    (after,) = team.agents()
    assert [move.level for move in moves(team)] == [1, 2, 3, 4] and "with loops" in moves(team)[0].reason
    assert (after.id, after.public_key, after.level, after.generation) == (before.id, before.public_key, 4, 1)
    assert (asked.kind, asked.tool, after.score >= 1) == ("proposal", "retire_agent", True)
    assert Counter(record.kind for record in team.events())["agent.started"] == 3
    assert NUDGE in moody.model.prompts[-1].messages[0]["content"]

    moody.is_ill = False
    work_until(team, lambda: team.agents()[0].level == 0)
    assert [move.level for move in moves(team)] == [1, 2, 3, 4, 3, 2, 1, 0]
    until(lambda: not team.decisions())
    assert team.memory("clerk").recall("When does it open?")[0].text == "The shop opens at nine."
    team.run("clerk", "hi")
    assert NUDGE not in str(moody.model.prompts[-1].messages) and team.verify(policy=True).ok


@pytest.mark.both_engines
def test_level_five_needs_a_person_and_a_successor_takes_over(start):
    moody = Moody()
    team, moody.is_ill = start(look, on=moody.model, setpoints=EAGER), True
    (before,) = team.agents()
    (asked,), moody.is_ill = work_until(team, team.decisions), False
    assert team.approve(asked, by="ada").result(10).output == "Approved and done."
    assert team.run("clerk", "hi", id="t").output == "Fine."
    (after,) = team.agents()
    assert (after.id, after.level, team.task("t").events()[-1].writer) == ("clerk-101", 0, "clerk-101")
    assert after.public_key != before.public_key and team.verify().ok
    team.stop()
    assert [agent.id for agent in start(look, on=moody.model, setpoints=EAGER).agents()] == ["clerk-101"]


def test_it_dwells_on_a_level_and_max_level_bounds_it(start):
    moody = Moody()
    team, moody.is_ill = start(look, on=moody.model), True
    work_until(team, lambda: team.agents()[0].level and team.agents()[0].score >= 1.5)
    team.role("clerk").set({"ladder_dwell_s": 0, "max_level": 2})
    work_until(team, lambda: team.agents()[0].level == 2 and team.agents()[0].score >= 1.5)
    assert [move.level for move in moves(team)] == [1, 2]


def test_denials_count_against_an_agent_only_if_it_was_not_asked(start, shop):
    model = ScriptedModel(
        lambda p: "No." if p.messages[-1]["role"] == "tool" else call("refund", order="A17", cents=20_000)
    )
    team = start(*shop.tools(), on=model, rules=[BIG.but(then="deny")], setpoints=EAGER)
    team.map("clerk", ["Pay back order A17"] * 60)
    work_until(team, lambda: moves(team), "What time is it?")
    assert "does not mention" in moves(team)[0].reason and int(moves(team)[0].reason.split()[3]) < 30
    work_until(team, lambda: team.agents()[0].score >= 1.5, "What time is it?")
    assert [move.level for move in moves(team)] == [1]


def test_an_isolated_agent_whose_place_is_given_up_does_no_more_work(start, model):
    start(replicas=2).stop()
    start(replicas=1).stop()
    team = start(replicas=2)
    for agent in ("clerk-1", "clerk-2"):
        team.agent(agent).isolate()
    task = team.submit("clerk", "hi")
    team.rollback("clerk")
    until(lambda: "clerk-2" not in Leases(team._journal).taken())
    assert (task.state, model.prompts) == ("accepted", [])


def test_level_two_asks_before_effects_and_level_four_brings_back_the_last_good_words(start, shop, model):
    model.will(*["ok"] * 21, call("refund", order="A", cents=1))
    with start(*shop.tools(), instructions="Be careful.") as team:
        team.map("clerk", ["hi"] * 20)
    team = start(*shop.tools(), instructions="Be reckless.")
    team.agent("clerk-1").set_level(4)
    team.run("clerk", "hi")
    assert model.prompts[-1].messages[0]["content"].startswith("Be careful.")
    assert waiting(team).decisions[0].rule_ids == ["ladder.refund"]


def test_work_moves_off_a_sick_agent_and_an_isolated_one_gets_none(cast, home):
    team = cast(acc.Role("clerk", replicas=2))

    def shares():
        return Counter(team.task(team.run("clerk", "hi").task_id).events()[-1].writer for _ in range(100))

    team.agent("clerk-1").set_level(1)
    assert 0 < shares()["clerk-1"] < 30
    cli("agent", "isolate", "clerk-1", "--home", home)
    assert shares() == {"clerk-2": 100}
    team.agent("clerk-2").isolate()
    with pytest.raises(acc.NotRunning, match="isolated"):
        team.run("clerk", "hi")
    task = team.submit("clerk", "hi")
    cli("agent", "nudge", "clerk-1", "Answer in French.", "--home", home)
    assert task.state == "accepted"
    cli("agent", "isolate", "clerk-1", "--lift", "--home", home)
    assert task.result(10).output == "hi" and "French" in team.scripts["clerk"].prompts[-1].messages[0]["content"]
    assert "Did you mean 'clerk-" in cli("agent", "level", "clerk-3", 1, "--home", home, code=2).stderr


def test_a_commit_under_a_false_signature_isolates_the_agent_that_it_names(start, home):
    team = start()
    forged = Write("t", [ev.TaskAccepted(ev.Request("nobody", "hi"))])
    journal_in(home).write(Key("clerk-1", Ed25519PrivateKey.generate()), forged)
    until(lambda: team.agents()[0].state == "isolated")
    assert "not its signature" in team.agents()[0].why


def test_drift_alone_reaches_level_two_and_a_change_of_subject_is_none(remembering):
    def sentence(*choices):
        return " ".join(map(dice.choice, choices))

    def bank():
        what = ["card", "transfer", "account", "payment", "balance", "loan", "deposit", "fee"]
        return sentence(
            ["Your", "The", "That"], what, ["is", "was", "will be"], ["blocked", "late", "ready", "charged"]
        )

    def farm():
        return sentence(["Goats", "Hens", "Cows", "Pigs"], ["graze", "sleep", "roam"], ["in barns", "on hills"])

    dice, answer = random.Random(0), lambda prompt: bank()
    team = remembering(on=ScriptedModel(lambda prompt: answer(prompt)), setpoints=EAGER.but(memory_top_k=0))
    team.map("clerk", [bank() for _ in range(200)])
    until(lambda: team.run("clerk", bank()) and team.agents()[0].drift is not None)
    answer = said
    for _ in range(5):
        team.map("clerk", [farm() for _ in range(8)])
    answer = lambda prompt: bank()  # noqa: E731
    team.map("clerk", [bank() for _ in range(60)])
    assert not moves(team)

    answer = lambda prompt: farm()  # noqa: E731
    until(
        lambda: team.map("clerk", [bank() for _ in range(4)]) and (a := team.agents()[0]).level == 2 and a.drift >= 1.5,
        60,
    )
    assert [move.level for move in moves(team)] == [1, 2] and "baseline" in moves(team)[0].reason


def test_phi_rises_with_the_silence_and_allows_for_beats_that_are_uneven():
    steady, uneven = Heartbeats(3), Heartbeats(3)
    for beat in range(20):
        steady.hear(beat, beat * 3)
        uneven.hear(beat, beat * 3 + beat % 2 - 1)
    assert steady.phi(59) < 0.1 < steady.phi(60) < uneven.phi(62) < 8 < steady.phi(63)


def test_a_new_id_in_a_template_neither_hides_a_drift_nor_is_one(embedder):
    def score(asked, answered):
        drift, texts = Drift(), [(f"Where is parcel h{n}?", f"Parcel h{n} has shipped.") for n in range(200)]
        for pair in texts + [(asked.format(n), answered.format(n)) for n in range(15)]:
            drift.see("agent", *MiniLm(None).embed(pair))
        return drift.score("agent")

    assert (
        score("Where is parcel h{}?", "Parcel d{} has shipped.")
        < 1
        <= score("Where is parcel d{}?", "Buy {} coins now!")
    )
