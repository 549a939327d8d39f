import itertools
from typing import Literal

import pytest
from helpers import ending, until
from pydantic import BaseModel

import acc_ray as acc
from acc_ray.memory import habit
from acc_ray.testing import ScriptedModel

TOPICS = {"card": "my debit card is broken", "loan": "I want a mortgage", "app": "the phone app crashes"}
OUTPUT = {"enum": [*TOPICS, "other"]}


class Teacher(ScriptedModel):
    def __init__(self):
        super().__init__(lambda prompt: self.answer(prompt.messages[-1]["content"]))
        self.renamed, self._count = {}, itertools.count()

    def answer(self, text):
        topic = next((topic for topic, words in TOPICS.items() if words in text), "other")
        return self.renamed.get(topic, topic)

    def texts(self, count):
        return [f"Case {n}: {[*TOPICS.values()][n % 3]}" for n in itertools.islice(self._count, count)]


@pytest.fixture
def model():
    return Teacher()


@pytest.fixture
def taught(remembering, model):
    def taught(**role):
        team = remembering(**{"output": OUTPUT, "reflexes": True} | role)
        team.map("clerk", model.texts(150))
        assert team.learn("clerk").reflex.startswith("stands")
        until(lambda: team.run("clerk", model.texts(1)[0]).source == "reflex")
        return team

    return taught


def share_by_reflex(results):
    return sum(result.source == "reflex" for result in results) / len(results)


def test_familiar_work_needs_no_model_also_after_a_restart(taught, remembering, model):
    team, texts = taught(), model.texts(200)
    calls, results = len(model.prompts), team.map("clerk", texts)
    assert ([result.output for result in results], share_by_reflex(results) > 0.8) == (
        [*map(model.answer, texts)],
        True,
    )
    assert len(model.prompts) - calls == sum(result.source == "model" for result in results)
    learned = team.learn("clerk")
    assert (learned.calls_saved, learned.audits) == (learned.by_reflex, learned.audits_agreed)
    assert (learned.tokens_saved > 1000, learned.curve[0][1], "<polyline" in learned._repr_html_()) == (True, 0, True)
    assert [
        team.run("clerk", text, **how).source for text, how in [("Sing of whales", {}), (texts[0], {"session": "s"})]
    ] == ["model"] * 2
    team.stop()
    team = remembering(output=OUTPUT, reflexes=True)
    until(lambda: team.run("clerk", model.texts(1)[0]).source == "reflex")
    assert team.verify().ok


def test_when_an_answer_changes_it_is_withdrawn_and_learned_again(taught, model, monkeypatch):
    team = taught()
    monkeypatch.setattr(habit, "AUDIT_RATE", 0.3)
    model.renamed = {"card": "other"}
    results = team.map("clerk", model.texts(300), concurrency=1)
    assert sum(result.output == "card" for result in results) < 40
    until(lambda: any(r.kind == "reflex.signed" and '"card"' in r.body.stale for r in team.events()))
    team.learn("clerk")
    results = team.map("clerk", model.texts(90))
    assert {result.output for result in results if result.source == "reflex"} == {"other", "loan", "app"}


@pytest.mark.parametrize(("one_miss_in", "stands"), [(30, True), (5, False)])
def test_when_audits_fall_short_across_all_answers_the_whole_is_withdrawn(one_miss_in, stands):
    watched = habit.Habit("clerk", "", 0.97, reflex=object())
    for number in range(1, 300):
        watched.audited(number, f"answer {number % 41}", number % one_miss_in != 0, is_sample=True)
    assert (watched.reflex is not None, watched.since == 0, watched.stale) == (stands, stands, {})


def test_feedback_outranks_the_model(taught, model):
    team, (text,) = taught(), model.texts(1)
    team.feedback(team.run("clerk", text), output="other")
    assert team.run("clerk", text).output == "other"
    team.learn("clerk")
    assert (team.run("clerk", text).output, team.run("clerk", model.texts(1)[0]).output != "other") == ("other", True)


def test_a_changed_role_or_forgotten_examples_end_it(taught, remembering, model):
    team = taught()
    team.stop()
    team = remembering(output=OUTPUT, reflexes=True, instructions="Judge anew.")
    assert (team.learn("clerk").reflex, team.verify().ok) == ("its examples no longer reach the aim", True)
    assert share_by_reflex(team.map("clerk", model.texts(20))) == 0
    team.stop()
    team = remembering(output=OUTPUT, reflexes=True)
    until(lambda: team.run("clerk", model.texts(1)[0]).source == "reflex")
    team.forget(task=[record.task_id for record in team.events() if record.kind == "task.accepted"])
    assert share_by_reflex(team.map("clerk", model.texts(20))) == 0


def test_its_answer_passes_the_gate(taught, remembering, model):
    taught().stop()
    team = remembering(output=OUTPUT, reflexes=True, rules=[acc.Rule("no", on="output", then="deny")])
    team.learn("clerk")
    until(lambda: (result := ending(team, model.texts(1)[0])).usage.steps == 0 and result.reason == "no")


def test_it_never_learns_text_from_outside_the_closed_set(remembering, model):
    plain = model.answer
    model.answer = lambda text: {"topic": plain(text), "who": "Alice"}
    team = remembering(output={"type": "object", "properties": {"topic": OUTPUT}}, reflexes=True)
    team.map("clerk", model.texts(100), principal="alice")
    assert team.learn("clerk").reflex.startswith("none yet")


class Closed(BaseModel):
    topic: Literal["a", "b"]
    urgent: bool | None


class Open(Closed):
    why: str


def test_only_a_role_with_closed_answers_and_no_effects_can_have_them(remembering, shop):
    for tools, role in [((), {}), ((), {"output": Open}), (shop.tools(), {"output": Closed})]:
        with pytest.raises(acc.BadInput, match="reflex"):
            remembering(*tools, reflexes=True, **role)
    assert remembering(output=Closed, reflexes=0.99).learn("clerk").reflex.startswith("none yet")
