import asyncio

import pytest
from helpers import cli, said, until, write
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import acc_ray as acc
from acc_ray import Plan, Step
from acc_ray.core.errors import ModelError
from acc_ray.core.progress import Progress
from acc_ray.core.prompts import Reply
from acc_ray.runtime.children import never_began
from acc_ray.testing import call

WORKER = acc.Role("worker")
LISTER = acc.Role("lister", output={"type": "object"})


def step(name, *after, role="worker", **more):
    return Step(name, role=role, depends_on=after, **{"task_description": name} | more)


def states(run):
    return {name: each.state for name, each in run.steps.items()}


def test_steps_receive_their_parents_outputs_and_fan_out_over_a_list(cast):
    team = cast(WORKER, LISTER, lister=[{"towns": ["Oslo", "Bergen"]}])
    plan = Plan([step("list", role="lister"), step("visit", for_each="list.towns"), step("tell", "visit")])
    result = team.run_plan(plan, "Norway", id="p")
    assert said(team.scripts["lister"].prompts[0]) == "list\n\nNorway"
    assert result.output == "tell\n\nResult of visit:\n1. visit\n\nOslo\n2. visit\n\nBergen"
    assert [task.id for task in team.task("p").children()] == ["p/list", "p/visit/0", "p/visit/1", "p/tell"]
    assert (result.usage.steps, result.source, team.verify().ok) == (4, "delegated", True)
    assert team.run_plan(plan, "Norway", id="p") == result
    with pytest.raises(acc.BadInput, match="another input"):
        team.run_plan(plan, "Sweden", id="p")


def test_several_last_steps_give_a_dict_and_an_empty_list_is_no_failure(cast):
    plan = Plan([step("none", for_each=[]), step("after", "none"), step("bare", for_each="input", task_description="")])
    assert cast(WORKER).run_plan(plan, ["a", "b"]).output == {
        "after": "after\n\nResult of none:\n[]",
        "bare": ["a", "b"],
    }


def test_a_failure_skips_its_dependants_alone_and_a_retry_redoes_only_that(cast):
    team = cast(WORKER, acc.Role("flaky"), flaky=[ModelError("No."), "Now."])
    run = team.submit_plan(Plan([step("a", role="flaky"), step("b", "a"), step("c", "b"), step("d")]))
    with pytest.raises(acc.TaskError, match=r"step_failed.*Step a ended as failed \(model_error\)"):
        run.result(10)
    assert states(run) == {"a": "failed", "b": "skipped", "c": "skipped", "d": "completed"}
    result = run.retry().result(10)
    assert ("Now." in result.output["c"], len(team.scripts["worker"].prompts), result.usage.steps) == (True, 3, 4)


def test_a_step_that_outlasts_its_timeout_fails(cast):
    team = cast(WORKER, worker=lambda prompt: asyncio.sleep(100))
    with pytest.raises(acc.TaskError, match="B-timeout"):
        team.run_plan(Plan([step("slow", timeout_s=0.1)]), timeout=10)


def test_a_fan_out_over_what_is_no_list_says_so(cast):
    with pytest.raises(acc.TaskError, match="cannot fan out: a is not a list"):
        cast(WORKER).run_plan(Plan([step("a"), step("b", for_each="a")]))


def test_a_plan_survives_crashes_and_redoes_no_finished_step(cast):
    team = cast(WORKER.but(max_parallel_tasks=2), worker=lambda prompt: asyncio.sleep(0.02, said(prompt)))
    run = team.submit_plan(Plan([step("a", for_each=[*range(1, 61)], task_description="")]))
    for done in range(5, 40, 5):
        until(lambda done=done: run.steps["a"].done >= done)
        team.crash()
    assert run.result(30).output == [*map(str, range(1, 61))]
    assert (run.peek().usage.steps, team.verify().ok) == (60, True)


def test_other_branches_go_on_while_one_waits_for_a_person(cast, shop):
    team = cast(WORKER, acc.Role("payer", tools=shop.tools(risk="high")), payer=[call("refund", order="A"), "Paid."])
    with pytest.raises(acc.TaskWaiting) as stuck:
        team.run_plan(Plan([step("pay", role="payer"), step("tell", "pay"), step("a"), step("b", "a")]), id="p")
    run = team.task("p")
    assert states(run) == {"pay": "waiting", "tell": "pending", "a": "completed", "b": "completed"}
    assert "  ○ tell (worker) pending  ← pay" in run.picture().splitlines()
    team.approve(stuck.value.decisions[0])
    assert "Paid." in run.result(10).output["tell"]


def test_taint_follows_the_edges_and_no_further(cast, shop):
    reader = acc.Role("reader", tools=[acc.tool(effect="read", untrusted_output=True)(shop.lookup)])
    team = cast(WORKER, reader, reader=[call("lookup", key="k"), "Read."])
    result = team.run_plan(
        Plan([step("read", role="reader"), step("a", "read"), step("b", "a"), step("apart")]), id="p"
    )
    assert [team.task(f"p/{name}").peek().taint for name in ("b", "apart")] == [("tool:lookup",), ()]
    assert result.taint == ("tool:lookup",)


def test_a_cancel_starts_no_more_steps(cast):
    team = cast(WORKER.but(max_parallel_tasks=3), worker=lambda prompt: asyncio.sleep(100))
    run = team.submit_plan(Plan([step("a", for_each=[*range(50)])]))
    until(lambda: len(team.scripts["worker"].prompts) == 3)
    run.cancel()
    assert team.status().tasks == {"cancelled": 4}


def test_stop_all_holds_a_plan(cast):
    team = cast(WORKER)
    team.stop_all()
    with pytest.raises(acc.TaskWaiting, match="STOP ALL") as stuck:
        team.run_plan(Plan([step("a"), step("b", "a")]))
    team.resume()
    assert stuck.value.task.result(10).usage.steps == 2


def test_a_wide_plan_keeps_within_its_tokens_and_a_retry_renews_them(cast):
    team = cast(
        WORKER, worker=lambda prompt: Reply("ok", input_tokens=8, output_tokens=min(92, prompt.max_tokens or 92))
    )
    run = team.submit_plan(Plan([step("a", for_each=[*range(150)])], max_run_tokens=10_000))
    with pytest.raises(acc.TaskError, match="B-tree") as stopped:
        run.result(30)
    assert (stopped.value.result.state, 9800 < run.peek().usage.total_tokens <= 10_000) == ("blocked", True)
    assert run.retry().result(30).usage.total_tokens == 15_000


def test_a_step_that_needs_more_than_its_share_gets_what_the_others_left(cast):
    plan = Plan([step("a", for_each=["small"] * 9 + ["large " * 5000], task_description="")], max_run_tokens=40_000)
    assert cast(WORKER, worker=lambda prompt: "ok").run_plan(plan, timeout=10).output == ["ok"] * 10


def test_a_model_writes_a_plan_and_is_told_what_is_wrong_with_it(cast):
    def plan(*pairs):
        return call(
            "run_plan",
            steps=[{"step_id": a, "role": "worker", "task_description": a, "depends_on": b} for a, b in pairs],
        )

    boss = acc.Role("boss", delegates=["worker"], tools=["run_plan"])
    team = cast(boss, WORKER, boss=[plan(("a", ["b"]), ("b", ["a"])), plan(("a", []), ("b", ["a"])), said])
    result = team.run("boss", "go")
    assert "wait for each other" in result.skipped_calls[0].result
    assert (result.output, result.usage.steps) == ("b\n\nResult of a:\na", 5)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"step_id": "a", "depends_on": "b"}, {"step_id": "b", "depends_on": ["a"]}], "wait for each other"),
        ([{"step_id": "a", "for_each": "a"}], "wait for each other"),
        ([{"step_id": "first"}, {"step_id": "b", "depends_on": ["frist"]}], "Did you mean 'first'"),
        ([{"step_id": "a"}, {"step_id": "a"}], "two steps"),
        ([{"step_id": "a"}, {"step_id": "b", "role": "workr"}], "Step b: .*Did you mean 'worker'"),
        ([{"step_id": "a", "reviewer": "worker"}], "its own work"),
        ([{"step_id": "a/b"}], "letters, digits"),
        ([{"step_id": "a", "task_description": ""}], "nothing to do"),
        ([{"step_id": "a", "for_each": "input"}], "none was given"),
        ([{"step_id": "a", "for_each": [0] * 100_001}], "100,000 tasks"),
        ([], "at least 1"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_runs(cast, steps, message):
    team = cast(WORKER)
    with pytest.raises(acc.BadInput, match=message):
        team.run_plan({"steps": [{"role": "worker", "task_description": "go"} | each for each in steps]})
    assert team.status().tasks == {}


def test_a_plan_draws_itself_and_its_text_stays_text(cast):
    plan = Plan([step("a", task_description="<script>"), step("b", "a", for_each=[1, 2])])
    run = cast(WORKER).submit_plan(plan)
    run.result(10)
    for html in (plan._repr_html_(), run._repr_html_()):
        assert (html.count("<path"), "<script>" in html) == (1, False)
    assert "worker 2/2" in run._repr_html_()


@given(st.lists(st.tuples(st.sets(st.integers(0, 9)), st.booleans()), min_size=1, max_size=10), st.randoms())
def test_in_any_order_a_step_runs_once_and_only_if_all_before_it_completed(shape, random):
    plan = Plan([step(f"s{n}", *(f"s{p}" for p in parents if p < n)) for n, (parents, _) in enumerate(shape)])
    progress, completed, ran = Progress(plan, None), set(), []
    while progress.ready:
        progress.ready.rotate(random.randrange(10))
        work = progress.ready.pop()
        assert completed >= {*work.stage.step.parents}
        ran.append(work.name)
        result = never_began(work.name, "", "")
        if shape[int(work.name[1:])][1]:
            completed.add(work.name)
            result = replace(result, state="completed")
        progress.settle(work, result)
    assert sorted(ran) == sorted(progress.stages.keys() - progress.doomed())


def test_the_command_runs_a_plan_in_accs_format(server):
    write("acc-config.yaml", f"llm: {{base_url: '{server.url}', model: m}}\nrole_definition: {{memory: false}}")
    steps = "- {step_id: 1, role: analyst, task_description: Look., enable_prompt_patches: false}\n"
    steps += "- {step_id: two, role: synthesizer, depends_on: [1], task_type: SUM, max_iterations: 1}\n"
    write("plan.yaml", f"plan_id: p\ncollective_id: sol-01\nmax_run_tokens: 0\nsteps:\n{steps}")
    assert "← 1" in cli("plan", "validate", "plan.yaml").stdout
    assert cli("plan", "run", "plan.yaml", "--id", "p").stdout == "answer: answer: Look.\n"
    assert "● two (synthesizer) completed" in cli("plan", "watch", "p").stderr
    assert len(server.requests) == 2
    write("plan.yaml", "steps: [{step_id: a, role: analist}]")
    assert "Did you mean 'analyst'" in cli("plan", "validate", "plan.yaml", code=2).stderr


@pytest.mark.parametrize("limit", [0, 100_000])
def test_a_step_has_its_roles_budget_once(cast, limit):
    costly = Reply(calls=(call("ask_worker", task="go"),), input_tokens=400, output_tokens=1)
    boss = acc.Role(
        "boss", delegates=["worker"], budget=acc.Budget(tokens=1000), setpoints=acc.Setpoints(max_repeats=99)
    )
    with pytest.raises(acc.TaskError) as ended:
        cast(boss, WORKER, boss=lambda prompt: costly).run_plan(Plan([step("a", role="boss")], max_run_tokens=limit))
    assert ended.value.result.usage.total_tokens < 1400


def test_a_retry_redoes_a_step_that_was_cancelled(cast):
    team = cast(WORKER, worker=[lambda prompt: asyncio.sleep(100), "Now."])
    run = team.submit_plan(Plan([step("a")]), id="p")
    until(lambda: team.scripts["worker"].prompts)
    team.task("p/a").cancel()
    until(lambda: run.state == "failed")
    assert (run.retry().result(10).output, team.verify().ok) == ("Now.", True)


def test_a_file_may_have_escaped_emoji_blank_keys_and_a_date(cast):
    text = 'plan_id: 2027-01-01\nsteps:\n- {step_id: a, role: worker, depends_on: , task_description: "\\ud83d\\ude00"}'
    assert cast(WORKER).run_plan(write("plan.yaml", text)).output == "😀"
