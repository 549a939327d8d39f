"""Golden prompts, comparisons and their reports."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import pytest
from helpers import cli, recalled, said, until, write

import acc_ray as acc
from acc_ray.client import eval_reports
from acc_ray.testing import ScriptedModel, call

GOLDEN = """
name: looks-up
description: In ACC's own format.
prompt: Find k1
target_role: clerk
target_agent_id: ""
operating_mode: AUTO
timeout_s: 30
expects:
  reply_non_empty: true
  blocked: false
  latency_max_ms: 60000
  output_contains: [VALUE-OF]
  output_matches_regex: 'K\\d'
  invocations_kind_contains: [skill]
  invocations_target_contains: [lookup]
"""


def golden(name="g", prompt="hi", **expects):
    return acc.Golden(name, prompt=prompt, target_role="clerk", expects=expects)


def test_accs_file_passes_and_each_miss_is_named(start, model, shop):
    team = start(*shop.tools(), rules=[acc.Rule("no", on="input", when={"text": {"contains": "bomb"}}, then="deny")])
    write("evals/a.yaml", GOLDEN)
    model.will(call("lookup", key="k1"), said, "No \x00 <idea>.", "Fine.")
    assert team.evals.run().ok
    done = team.evals.run("evals", golden("stopped", "A bomb", blocked=True), golden("let through", blocked=True))
    assert [(each.passed, len(each.misses)) for each in done.verdicts] == [(False, 4), (True, 0), (False, 1)]
    suite = ElementTree.fromstring(eval_reports.junit(done))[0]
    assert (suite.get("tests"), suite.get("failures"), "<idea>" in suite[0][0].text) == ("3", "2", True)
    assert [each.score for each in team.evals.history()] == ["current 1/3", "current 1/1"]


def test_two_versions_are_compared_and_the_role_stays_as_it_is(start):
    echo = ScriptedModel(lambda prompt: prompt.messages[0]["content"])
    start(on=echo, purpose="Old words.").stop()
    team = start(on=echo, purpose="New words.")
    done = team.evals.run(golden(output_contains="new"), versions=[1])
    assert (done.score, done.ok, team.run("clerk", "hi").output) == ("current 1/1, version 1 0/1", False, "New words.")
    older = team.evals.run(golden(output_contains="old"), versions=[1])
    assert [
        case[0].tag for case in ElementTree.fromstring(eval_reports.junit(older)).iter("testcase") if len(case)
    ] == ["skipped"]
    assert (cut := team.evals.history(1)[0]).score == "version 1 1/1, 1 missing" and not cut.ok


def test_numbers_are_expected_as_they_were_typed(start):
    write("evals/a.yaml", "name: 1\nprompt: 19.95 2134\ntarget_role: clerk\nexpects: {output_contains: [19.90, 02134]}")
    (verdict,) = start(on=ScriptedModel(said)).evals.run().verdicts
    assert verdict.misses == ["The answer lacks '19.90'.", "The answer lacks '02134'."]


def test_what_an_evaluation_hands_on_is_no_real_work_either():
    roles = [acc.Role("clerk", delegates=["helper"], memory=False), acc.Role("helper", purpose="Help.", memory=False)]
    with acc.testing.start(roles, ScriptedModel([call("ask_helper", task="go"), "Helped.", "Done."])) as team:
        (verdict,) = team.evals.run(golden()).verdicts
        (child,) = team._journal.tasks([row.id for row in team._journal.below(verdict.task_id)])
        assert (child.request.is_trial, len(team.evals.history()[0].verdicts)) == (True, 1)


def test_another_model_stands_in(start, server, spare):
    ours, other = (acc.Model("openai_compat", model="m", base_url=each.url) for each in (server, spare))
    assert start(on=ours).evals.run(golden(), models=[other]).ok
    assert (len(server.requests), len(spare.requests)) == (1, 1)


def test_an_evaluation_recalls_no_earlier_one(remembering, model):
    team = remembering()
    model.will("Paris is the capital.", "Again.")
    for _ in "ab":
        team.evals.run(golden(prompt="What is the capital of France?"))
        team.index_memory()
    assert recalled(model) == []


def test_scheduled_runs_are_judged_and_join_the_history(start, monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.standing_step.next_time", lambda _, after: time.time() + 0.2)
    team = start(on=ScriptedModel(said))
    team.evals.schedule("@daily", golden(output_contains="bye"))
    assert until(team.evals.history)[0].verdicts[0].misses == ["The answer lacks 'bye'."]
    with pytest.raises(acc.BadInput, match="same schedule"):
        team.evals.schedule("@daily", golden("a b"), golden("a-b"))
    assert [*team.schedules()] == ["eval-g"]


def test_the_command_exits_by_the_verdict_and_reports_to_junit_and_mlflow(start, home, monkeypatch):
    posts = []

    class Tracker(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"experiment_id": "1", "run": {"info": {"run_id": "r"}}}')

    start(on=ScriptedModel(said))
    assert "Did you mean 'expects'" in cli("eval", "validate", write("b.yaml", "expect: {}"), code=2).stderr
    with HTTPServer(("127.0.0.1", 0), Tracker) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        write("roles/clerk/role.yaml", "purpose: Edited since.")
        done = cli("eval", "run", write("a.yaml", GOLDEN), "--junit", "out/j.xml", "--mlflow", "--home", home, code=1)
        server.shutdown()
    assert "not its changed files" in done.stderr
    assert ("lookup was not called" in done.stdout, ElementTree.parse("out/j.xml").getroot()[0].get("failures")) == (
        True,
        "1",
    )
    assert (posts[2]["metrics"][0]["key"], posts[2]["metrics"][0]["value"], posts[3]["status"]) == (
        "pass_rate",
        0,
        "FINISHED",
    )


def test_a_missing_folder_or_a_bad_pattern_is_refused(start):
    with pytest.raises(acc.NotFound, match="no golden prompt"):
        start().evals.run()
    with pytest.raises(acc.BadInput, match="no regular expression"):
        golden(output_matches_regex="(")
