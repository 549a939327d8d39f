"""Replay, a user's own Rego, runtime evidence and the compliance scan."""

import json
import shutil
import socket
import subprocess

import pytest
from helpers import ROOT, cli, ending, journal_in, program, until, waiting, write
from hypothesis import given
from hypothesis import strategies as st
from shop import BIG, refunder

import acc_ray as acc
from acc_ray.core import events as ev
from acc_ray.governance.evidence import PROGRAMS, finding_of, sighting_in
from acc_ray.journal.commit import Write
from acc_ray.testing import ScriptedModel

REGO = """
package acc.policy

deny contains "no-x" if input.args.order == "X"

ask contains "guest" if {
	input.kind == "tool"
	input.principal == "guest"
}

allow := true
"""
RULED_ANSWERS = [
    ("deny", "secret", 'contains(input.args.text, "secret")'),
    ("ask", "doubt", 'contains(input.args.text, "doubt")'),
    ("ask", "plan", 'input.tool == "plan"; contains(input.args.text, "hi")'),
]
POD = socket.gethostname()
FALCO = {"rule": "Launch", "output_fields": {"evt.type": "execve", "proc.exepath": "/tmp/miner", "k8s.pod.name": POD}}


@pytest.fixture
def team(start, shop, home, monkeypatch):
    """Three refunds, of which a person approved the largest."""
    team = start(*shop.tools(), on=ScriptedModel(refunder), rules=[BIG], purpose="Refund.")
    monkeypatch.setenv("ACC_HOME", str(home))
    for order, cents in (("A", 50), ("X", 500)):
        team.run("clerk", {"order": order, "cents": cents}, id=order)
    team.approve(waiting(team, {"order": "C", "cents": 20_000}, id="C").decisions[0]).result(10)
    return team


@pytest.mark.both_engines
def test_replay_shows_what_a_rule_or_a_setpoint_would_have_changed_and_changes_nothing(team):
    before = team.status().events
    rule = "{id: small, tool: refund, when: {cents: {gt: 100}}, then: deny}"
    found = json.loads(cli("policy", "replay", "--rule", rule, "--json").stdout)
    changes = [(each["task_id"], each["was"], each["would_be"]) for each in found["changes"]]
    assert changes == [("X", "allow", "deny"), ("C", "ask", "deny"), ("C", "allow", "deny")]
    assert team.replay(setpoints={"budget.steps": 1}).counts == {"allow to deny": 3}
    assert team.replay(rules=[acc.Rule("talk", on="output", when={"text": "Done."}, then="ask")]).changed == 3
    assert (found["decisions"], team.status().events) == (13, before)
    assert "no tool 'refnd'" in cli("policy", "replay", "--rule", rule.replace("refund", "refnd"), code=2).stderr
    assert "does not read" in cli("policy", "replay", "--setpoint", "max_repairs=1", code=2).stderr


def test_verify_holds_each_decision_to_the_policy_of_its_day(team, home):
    team.role("clerk").add_rule(acc.Rule("none", tool="refund", then="deny"))
    assert "13 decisions follow" in cli("verify", "--policy").stdout
    assert "rule big, and approved" in cli("policy", "explain", "C").stdout.replace(BIG.id, "big")

    journal, call = journal_in(home), ev.Call("1.0", "", "refund", {"order": "Z", "cents": 1})
    allowed = ev.Ruling("allow", (), 0, journal.head().control)
    events = [ev.ModelReplied("", (call,), ev.Usage(), allowed), ev.ToolIntended("1.0", False, allowed)]
    accepted, ended = ev.TaskAccepted(ev.Request("clerk", "hi"), "me"), ev.TaskEnded("cancelled", "cancelled")
    journal.write(journal.key("clerk-1"), Write("Z", [accepted, *events, ended]))
    found = team.verify(policy=True)
    assert team.verify().ok and journal.record(found.first_bad).kind == "tool.intended" and "says deny" in found.problem
    team.forget(task="Z")


def test_a_users_rego_is_built_tried_and_applied_and_can_only_narrow(team, shop):
    program("opa", "conda-forge")
    write("policy/shop.rego", REGO)
    write("policy/shop_test.rego", 'package acc.policy\n\ntest_x if "no-x" in deny with input.args as {"order": "X"}')
    assert "acc policy build" in cli("policy", "apply", code=2).stderr
    cli("policy", "build")
    assert "PASS" in cli("policy", "test").stdout
    assert [change.task_id for change in team.replay(policy="policy").changes] == ["X"]
    cli("policy", "apply")
    assert "U-no-x" in team.run("clerk", {"order": "X", "cents": 1}).skipped_calls[0].result
    assert waiting(team, {"order": "A", "cents": 20_000}).decisions[0].rule_ids == [BIG.id]
    asked = waiting(team, {"order": "A", "cents": 1}, principal="guest").decisions[0]
    assert (asked.rule_ids, team.approve(asked).result(10).output) == (["U-guest"], "Done.")
    cli("policy", "apply", "--clear")
    assert team.run("clerk", {"order": "X", "cents": 1}).tool_calls and team.verify(policy=True).ok


def test_a_users_rego_judges_the_answers_of_peers_and_plans(world):
    program("opa", "conda-forge")
    _, edge = world.pair()
    rules = (f'{then} contains "{word}" if {{ input.kind == "output"; {test} }}' for then, word, test in RULED_ANSWERS)
    write("policy/own.rego", "package acc.policy\n" + "\n".join(rules))
    cli("policy", "build")
    cli("policy", "apply", "--home", edge.home)
    edge._channel.forget_roles()
    assert edge.map("hub/expert", ["a secret"])[0].reason == "U-secret"
    plan = acc.Plan([acc.Step("a", role="clerk", task_description="hi")])
    for answer, state in ((edge.approve, "completed"), (edge.reject, "blocked")):
        tasks = [edge.submit("hub/expert", "a doubt"), edge.submit_plan(plan)]
        until(lambda: len(edge.decisions()) == 2)
        for decision in edge.decisions():
            answer(decision)
        until(lambda: {task.state for task in tasks} == {state})  # noqa: B023
    assert edge.verify(policy=True).ok


@pytest.mark.parametrize(
    ("rego", "advice"),
    [
        ('package acc.polcy\ndeny contains "a" if input.tainted', "decides nothing"),
        ("package acc.policy\ndeny if input.tainted", "decides nothing"),
        ("package acc.policy\ndeny contains", "rego_parse_error"),
        ('package acc.policy\ndeny contains sprintf("%v", [input.tool]) if true', "sprintf"),
    ],
)
def test_rego_that_would_protect_nothing_does_not_build(rego, advice):
    program("opa", "conda-forge")
    write("policy/own.rego", rego)
    assert advice in cli("policy", "build", code=2).stderr


def test_a_candidate_constitution_is_replayed(team, tmp_path):
    program("opa", "conda-forge")
    folder = shutil.copytree(ROOT / "policies", tmp_path / "policies")
    write(folder / "constitution.rego", (folder / "constitution.rego").read_text().replace('"write": 3', '"write": 4'))
    subprocess.run([folder / "build.sh"], check=True)
    assert team.replay(policy=folder / "constitution.wasm").counts == {"allow to ask": 2}


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (FALCO, ("falco", "execve", "/tmp/miner", "K-001")),
        (
            {"rule": "Read sensitive file", "output_fields": {"fd.name": "/proc/7/mem"}},
            ("falco", "openat", "/proc/7/mem", "K-002"),
        ),
        ({"process_exec": {"process": {"binary": "/usr/bin/git"}}}, ("tetragon", "execve", "/usr/bin/git", "")),
        ({"process_exec": {"process": {"binary": "/bin/../tmp/x"}}}, ("tetragon", "execve", "/bin/../tmp/x", "K-001")),
        (
            {"process_kprobe": {"args": [{"file_arg": {"path": "/proc/self/mem"}}]}},
            ("tetragon", "openat", "/proc/self/mem", "K-002"),
        ),
        (
            {"violationType": "PROCESS_EVENT", "processViolation": {"name": "/tmp/x"}},
            ("rhacs", "execve", "/tmp/x", "K-001"),
        ),
        ({"DstAddr": "192.0.2.7", "DstPort": 443}, ("netobserv", "connect", "192.0.2.7:443", "")),
    ],
)
def test_each_monitors_events_take_one_form(event, expected):
    assert finding_of(*sighting_in(event), PROGRAMS) == ev.Finding(*expected)


KEYS = st.sampled_from(["output_fields", "process_kprobe", "process_exec", "alert", "args", "hook", "DstAddr", "rule"])


@given(
    st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))
)
def test_no_event_breaks_the_reader(event):
    try:
        sighting_in(event)
    except ValueError as error:
        assert "no event of Falco" in str(error)


def test_evidence_is_observed_until_it_is_enforced_and_counts_only_in_its_own_pod(team):
    order, other = {"order": "A", "cents": 1}, json.dumps(FALCO).replace(POD, "elsewhere")
    assert (
        "1 of pods with no agent, and 1 unreadable"
        in cli("evidence", "ingest", "-", "--enforce", input=f"{other}\nnonsense\n").stdout
    )
    assert "only observed" in cli("evidence", "ingest", write("falco.jsonl", json.dumps(FALCO))).stderr
    assert team.run("clerk", order).output == "Done." and "K-001" in until(lambda: team.agents()[0].why)
    flows = [{"DstAddr": "192.0.2.7", "DstPort": port, "SrcK8S_Name": POD} for port in range(200)]
    team.ingest_evidence(flows, enforce=True)
    assert (ending(team, order).reason, len(team.agent("clerk-1").findings())) == ("K-001", 65)
    team.agent("clerk-1").set_level(5)
    assert ending(team, order).reason == "K-001"
    cli("evidence", "clear", "clerk-101")
    assert team.run("clerk", order).output == "Done." and team.verify(policy=True).ok


def test_a_control_is_covered_only_by_a_measure_in_force_with_evidence(team, tmp_path):
    def covered(*frameworks):
        return {each.control for each in team.scan(*frameworks).controls if each.covered}

    assert covered("EU_AI_ACT") == {"Art-9", "Art-12", "Art-13", "Art-15"}
    team.stop_all()
    team.resume()
    team.role("clerk").set({"max_level": 0})
    assert covered("eu_ai_act") == {"Art-9", "Art-12", "Art-13", "Art-14"}

    controls = [{"control_id": 1, "covered_by": [f"rule:{BIG.id}"]}, {"control_id": 2, "covered_by": "rule:gone"}]
    controls.append({"control_id": 3, "title": "<script>refund approval</script>", "category": "oversight"})
    own = write("own.yaml", json.dumps({"framework_id": "own", "controls": controls}))
    assert covered(own) == {"1"}
    cli("scan", own, "--html", "report.html", "--fail-on", "high", code=1)
    assert "&lt;script&gt;" in (tmp_path / "report.html").read_text()
    assert len({each.framework for each in team.scan().controls}) == 4


def test_gaps_become_proposals_once(start, shop):
    team = start(*shop.tools(), on=ScriptedModel(refunder))
    assert team.scan("eu_ai_act", propose=True).proposals == team.scan("eu_ai_act", propose=True).proposals
    team.approve(next(decision for decision in team.decisions() if decision.tool == "note_gap")).result(10)
    (rule,) = [decision for decision in team.decisions() if decision.tool == "add_rule"]
    team.approve(rule).result(10)
    assert waiting(team, {"order": "A", "cents": 1}).decisions[0].rule_ids == ["C-ask-refund"]
    assert "no person has approved a call" in next(
        gap.why for gap in team.scan("eu_ai_act").gaps if gap.control == "Art-14"
    )
