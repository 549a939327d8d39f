"""Setpoints, rules, roles and keys that change under a running collective."""

import json

import pytest
import tuner
from helpers import cli, ending, journal_in, until, waiting, write
from shop import BIG, refunder

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.core.errors import JournalDamaged
from acc_ray.journal.commit import Write
from acc_ray.testing import ScriptedModel

pytestmark = pytest.mark.usefixtures("quick_arbiter")


@pytest.mark.both_engines
def test_a_setpoint_is_live_bounded_and_outlasts_a_start_until_it_is_reset(start, shop, home):
    team, order = start(*shop.tools(), on=ScriptedModel(refunder)), {"order": "A", "cents": 1}
    cli("setpoints", "set", "clerk", "budget.steps=1", "--home", home)
    assert ending(team, order).reason == "B-steps"
    for wrong, advice in (
        ("max_hops=17", "less than or equal to 16"),
        ("max_hops=few", "integer"),
        ("max_hop=1", "mean"),
    ):
        assert advice in cli("setpoints", "set", "clerk", wrong, "--home", home, code=2).stderr
    team.stop()
    team = start(*shop.tools(), on=ScriptedModel(refunder), purpose="Changed.")
    assert (team.role("clerk").get()["budget.steps"].declared, ending(team, order).reason) == (25, "B-steps")
    team.role("clerk").reset()
    assert team.run("clerk", order).output == "Done."


def test_a_setpoint_without_the_arbiters_signature_takes_no_effect(start, home):
    start().stop()
    (journal := journal_in(home)).write(
        journal.key("clerk-1"), Write(None, [ev.SetpointsSigned("clerk", {"max_hops": 16})])
    )
    with pytest.raises(JournalDamaged, match="arbiter's signature"):
        journal.control().role("clerk")
    assert "may not write" in acc.verify(home=home).problem
    journal.write(
        key := journal.key("arbiter"), Write(None, [journal.control().sign(key, ev.SetpointsSigned("clerk", {}))])
    )


def test_the_tuner_converges_in_a_simulation():
    reached = sorted([*tuner.simulate(seed, 60)][-1] for seed in range(20))
    assert tuner.chance(tuner.START) < 0.61 and reached[0] > 0.84 and reached[10] > 0.88


def test_the_tuner_finds_that_more_repairs_help_and_keeps_off_auto_tasks_and_pins(start):
    model = ScriptedModel(lambda prompt: "true" if len(prompt.messages) >= 8 else "perhaps")
    team = start(on=model, output={"type": "boolean"}, tuned=True, setpoints=acc.Setpoints(tune_every=10, max_level=0))
    team.role("clerk").pin("max_repeats")
    team.map("clerk", ["hi"] * 40)

    def changes():
        return [record.body for record in team.events() if getattr(record.body, "by", "") == "tuner"]

    assert not changes()
    until(lambda: team.map("clerk", ["hi"] * 10, mode="ACCEPT_EDITS") and len(changes()) > 8, 60)
    assert {name for change in changes() for name in change.values} == {"max_repairs"}
    assert min(change.values["max_repairs"] for change in changes()[-2:]) >= 3 and "reward" in changes()[-1].reason


def test_rejections_become_a_rule_with_evidence_and_a_replay_once_a_person_approves(start, shop):
    team = start(*shop.tools(), on=ScriptedModel(refunder), rules=[BIG])
    team.approve(waiting(team, {"order": "A", "cents": 20_000}).decisions[0]).result(10)
    rejected = [team.reject(waiting(team, {"order": o, "cents": 50_000 + ord(o)}).decisions[0]) for o in "ABCDE"]
    (proposal,) = until(team.decisions)
    assert (proposal.kind, proposal.args["rule"]["when"]) == ("proposal", {"cents": {"gte": 50_065}})
    assert proposal.args["evidence"] == [task.id for task in rejected]
    assert proposal.args["replay"] == {"ask to deny": 5} and len(team.role("clerk").rules()) == 1

    team.approve(proposal, by="ada").result(10)
    assert team.run("clerk", {"order": "F", "cents": 60_000}).skipped_calls[0].status == "denied"
    assert waiting(team, {"order": "F", "cents": 30_000}) and team.role("clerk").rules()[1].source == "ada"
    team.role("clerk").remove_rule(proposal.args["rule"]["id"])
    assert waiting(team, {"order": "F", "cents": 60_000}) and team.verify(policy=True).ok


def test_denials_that_share_a_value_become_a_proposal_which_a_person_can_turn_down(start, shop):
    team = start(*shop.tools(), on=ScriptedModel(refunder), rules=[BIG.but(then="deny")])
    team.map("clerk", [{"order": order, "cents": 5} for order in "ABCDEFGX"])
    team.map("clerk", [{"order": "X", "cents": 20_000 + more} for more in range(5)])
    (proposal,) = until(team.decisions)
    assert (proposal.args["rule"]["when"], proposal.args["replay"]) == ({"order": {"eq": "X"}}, {"allow to ask": 1})
    assert "nothing was changed" in team.reject(proposal).result(10).output and len(team.role("clerk").rules()) == 1
    assert proposal.task_id in team.forget(task=proposal.args["evidence"][0]).derived and team.verify().ok


def test_a_rule_that_json_cannot_hold_is_refused():
    with pytest.raises(acc.BadInput, match="finite"):
        acc.Rule("endless", when={"cents": {"in": [1, float("inf")]}}, then="ask")


def test_a_live_rule_outlasts_the_removal_of_its_tool(start, shop, home):
    with start(*shop.tools()):
        cli("rules", "add", "clerk", "{id: none, tool: refund, then: deny}", "--home", home)
        assert (
            "no tool 'refnd'"
            in cli("rules", "add", "clerk", "{id: a, tool: refnd, then: ask}", "--home", home, code=2).stderr
        )
    with start() as team:
        assert team.role("clerk").rules() == []
    assert [rule.id for rule in start(*shop.tools()).role("clerk").rules()] == ["none"]


@pytest.mark.both_engines
def test_keys_rotate_under_running_writers_and_all_history_verifies(start, shop, tmp_path):
    team = start(*shop.tools(), on=ScriptedModel(refunder), rules=[BIG])
    team.role("clerk").set({"max_hops": 2})
    first, second = (waiting(team, {"order": order, "cents": 20_000}).decisions[0] for order in "AB")
    team.stop_all()
    task = team.approve(first)
    team.export_seal(tmp_path / "seal.json")
    keys = [team.rotate_key(name) for name in ("operator", "arbiter", "clerk-1", "arbiter")]
    team.resume()
    assert task.result(10).output == team.approve(second).result(10).output == "Done."
    assert team.agents()[0].public_key == keys[2]
    team.stop()
    assert start(*shop.tools(), purpose="New.").verify(tmp_path / "seal.json", policy=True).ok
    with pytest.raises(acc.NotFound, match="Peers have pinned"):
        team.rotate_key("bridge")


def test_a_key_that_was_rotated_out_signs_nothing_more(start, home, monkeypatch):
    with start() as team:
        team.rotate_key("operator")
    monkeypatch.setattr(journal := journal_in(home), "_rotated_key", lambda *_: None)
    journal.write(journal.vault.key("operator"), Write(None, [ev.StopChanged(False, "thief")]))
    assert "not signed by 'operator'" in acc.verify(home=home).problem


@pytest.fixture
def project(server, home, monkeypatch):
    monkeypatch.setenv("ACC_HOME", str(home))
    write("acc-config.yaml", f"llm: {{base_url: '{server.url}', model: m}}")
    with acc.testing.start([acc.Role("clerk", purpose="First.", memory=False)], server.model(), home=home) as team:

        def purpose():
            team.run("clerk", "hi")
            return server.requests[-1]["messages"][0]["content"]

        yield team, purpose


def edit(purpose):
    write("roles/clerk/role.yaml", f"{{purpose: {purpose}, memory: false}}")


def test_a_role_is_infused_compared_and_rolled_back_live(project):
    team, purpose = project
    edit("Second.")
    assert "-purpose: First.\n+purpose: Second." in cli("role", "diff", "clerk").stdout
    assert (cli("role", "reload").stdout, purpose()) == ("clerk is at version 2.\n", "Second.")
    cli("role", "rollback", "clerk", "--by", "ada")
    assert (cli("role", "reload").stdout, purpose()) == ("Nothing has changed.\n", "First.")
    assert [(each.by, each.changed) for each in team.history("clerk")][2] == ("ada", ["purpose"])
    cli("role", "infuse", "clerk")
    assert purpose() == "Second." and "purpose: First." in cli("role", "show", "clerk", "--version", 3).stdout
    assert json.loads(cli("role", "list", "--json").stdout)[0]["version"] == 4
    write("roles/clerk/role.yaml", "{tools: [fs_raed]}")
    assert "Did you mean 'fs_read'" in cli("role", "lint", code=1).stdout


@pytest.mark.own_engine
def test_an_update_that_is_unsigned_altered_replayed_older_or_anothers_is_refused(project, tmp_path, server):
    _, purpose = project
    for name in ("older", "update"):
        edit(name)
        cli("role", "sign", "clerk", "--output", f"{name}.json")
    update = json.loads((tmp_path / "update.json").read_text())
    acc.testing.start([acc.Role("clerk", memory=False)], server.model(), home=tmp_path / "other").stop()
    assert "another collective" in cli("role", "infuse", "update.json", "--home", tmp_path / "other", code=1).stderr
    for change in ({"signature": ""}, {"definition": update["role"]["definition"] | {"mode": "PLAN"}}):
        write("forged.json", json.dumps(update | {"role": update["role"] | change}))
        assert "signature" in cli("role", "infuse", "forged.json", code=1).stderr
    cli("role", "infuse", "update.json")
    for name in ("update.json", "older.json"):
        assert "which is at 2" in cli("role", "infuse", name, code=1).stderr
    assert purpose() == "update"
