"""Handing work on: a child task under its parent's budget, mode, taint and cancel."""

import asyncio

import pytest
from helpers import ending, on_disk, said, told, until, waiting
from shop import BIG

import acc_ray as acc
from acc_ray.core.prompts import Reply
from acc_ray.journal.reader import Reader
from acc_ray.testing import call

pytestmark = pytest.mark.both_engines

CLERK = acc.Role("clerk", delegates=["expert"])
EXPERT = acc.Role("expert", purpose="Knows about refunds.")


def asks(role, task="help"):
    """A script that hands the work on, and then repeats what came of it."""
    return lambda prompt: said(prompt) if prompt.messages[-1]["role"] == "tool" else call(f"ask_{role}", task=task)


async def never(prompt):
    await asyncio.sleep(1000)


def test_a_delegate_is_a_tool_whose_child_task_is_paid_for_by_the_parent(cast):
    team = cast(CLERK, EXPERT, clerk=asks("expert", "What is the limit?"), expert=["100 dollars."])
    result = team.run("clerk", "go", id="t", principal="alice")
    (child,) = team.task("t").children()
    assert (result.output, result.usage.steps, child.peek().role) == ("100 dollars.", 3, "expert")
    assert "Knows about refunds." in team.scripts["clerk"].prompts[0].tools[0].description
    assert (said(team.scripts["expert"].prompts[0]), child.events()[0].body.request.principal) == (
        "What is the limit?",
        "alice",
    )
    assert team.verify().ok


def test_a_childs_approval_is_in_the_one_queue_with_its_chain(cast, shop):
    payer = acc.Role("payer", tools=shop.tools(), rules=[BIG])
    scripts = {
        "clerk": asks("expert"),
        "expert": asks("payer"),
        "payer": [call("refund", order="A", cents=20_000), "Paid."],
    }
    team = cast(CLERK, EXPERT.but(delegates=["payer"]), payer, **scripts)
    stuck = waiting(team, id="t")
    (decision,) = team.decisions()
    assert (stuck.decisions, decision.chain, decision.root_task_id) == ([decision], ["clerk", "expert", "payer"], "t")
    assert "waits for t/1.0 (expert)" in stuck.task.peek().detail
    assert [agent.tasks for agent in team.agents()] == [0, 0, 0]
    team.crash()
    team.approve(decision)
    assert (stuck.task.result(10).output, shop.refunds, team.verify().ok) == ("Paid.", [("A", 20_000)], True)


def test_work_is_not_handed_back(cast):
    team = cast(CLERK, EXPERT.but(delegates=["clerk"]), clerk=asks("expert"), expert=asks("clerk"))
    assert "A-cycle" in team.run("clerk", "go", id="t").output
    assert team.task("t/1.0").children() == []


def test_the_first_roles_hop_limit_holds_for_all_below_it(cast):
    roles = [acc.Role(name, delegates=[to]) for name, to in ("ab", "bc", "cd")]
    first = roles[0].but(setpoints=acc.Setpoints(max_hops=2))
    team = cast(first, *roles[1:], acc.Role("d"), a=asks("b"), b=asks("c"), c=asks("d"))
    assert "A-hops" in team.run("a", "go").output
    assert team.run("b", "go").output == "help"


def test_a_heavy_child_cannot_spend_past_its_parents_budget(cast):
    heavy = EXPERT.but(purpose="Think hard. " * 400)
    team = cast(CLERK.but(budget=acc.Budget(tokens=400)), heavy, clerk=asks("expert"))
    result = team.run("clerk", "go")
    assert "expert ended as blocked (B-tree)" in result.output
    assert (team.scripts["expert"].prompts, result.usage.total_tokens <= 400) == ([], True)


def test_children_side_by_side_split_what_is_left_and_keep_it_across_a_crash(cast, shop):
    def busy(prompt):
        return call("lookup", key=str(len(prompt.messages)))

    both = [call("ask_expert", task="one"), call("ask_expert", task="two")]
    team = cast(
        CLERK.but(budget=acc.Budget(steps=8)), EXPERT.but(tools=shop.tools()), clerk=[both, "No luck."], expert=busy
    )
    shop.hang, task = True, team.submit("clerk", "go")
    until(lambda: len(shop.lookups) == 2)
    team.crash()
    shop.hang = False
    assert (task.result(20).usage.steps, [child.peek().usage.steps for child in task.children()]) == (8, [3, 3])


@pytest.mark.parametrize(("given", "rule"), [({"untrusted": True}, "A-taint"), ({"mode": "ACCEPT_EDITS"}, "A-mode")])
def test_taint_and_a_narrowed_mode_reach_every_descendant(cast, shop, given, rule):
    step = {"step_id": "pay", "role": "payer", "task_description": "Pay."}
    scripts = {
        "clerk": asks("expert"),
        "expert": [call("run_plan", steps=[step])],
        "payer": [call("refund", order="A")],
    }
    planner = EXPERT.but(delegates=["payer"], tools=["run_plan"])
    team = cast(CLERK, planner, acc.Role("payer", tools=shop.tools()), **scripts)
    (decision,) = waiting(team, **given).decisions
    assert (decision.rule_ids, decision.chain, shop.refunds) == ([rule], ["clerk", "expert", "payer"], [])


def test_a_roles_own_mode_narrows_its_children(cast, shop):
    team = cast(
        CLERK.but(mode="PLAN"),
        EXPERT.but(tools=shop.tools()),
        clerk=asks("expert"),
        expert=[call("refund", order="A"), said],
    )
    assert ("A-plan" in team.run("clerk", "go", mode="AUTO").output, shop.refunds) == (True, [])


def test_what_a_child_read_taints_its_parent(cast, shop):
    web = acc.tool(effect="read", untrusted_output=True)(shop.lookup)
    scripts = {
        "clerk": [call("ask_expert", task="read"), call("refund", order="A")],
        "expert": [call("lookup", key="k"), "Pay!"],
    }
    team = cast(CLERK.but(tools=shop.tools()), EXPERT.but(tools=[web]), **scripts)
    assert "tool:lookup" in waiting(team).decisions[0].summary


def test_a_cancel_reaches_the_whole_tree(cast, shop):
    both = [call("ask_expert", task="think"), call("ask_payer", task="pay")]
    roles = [CLERK.but(delegates="expert payer"), EXPERT.but(delegates=["slow"]), acc.Role("slow")]
    payer = acc.Role("payer", tools=shop.tools(risk="high"))
    team = cast(*roles, payer, clerk=[both], expert=asks("slow"), slow=never, payer=[call("refund", order="A")])
    task = team.submit("clerk", "go")
    until(lambda: team.decisions() and team.scripts["slow"].prompts)
    task.cancel()
    assert (task.state, team.status().tasks, team.decisions(), team.verify().ok) == (
        "cancelled",
        {"cancelled": 4},
        [],
        True,
    )
    assert task.peek().usage.steps == 3


@pytest.mark.parametrize("clerk", [CLERK, acc.Role("clerk", reviewer="expert")], ids=["delegate", "reviewer"])
def test_a_cancel_that_reaches_the_child_first_ends_the_parent_too(cast, monkeypatch, clerk):
    hears = Reader.cancelling
    monkeypatch.setattr(Reader, "cancelling", lambda *given: [] if "clerk" in given else hears(*given))
    team = cast(clerk, EXPERT, clerk=asks("expert") if clerk.delegates else "A draft.", expert=never)
    task = team.submit("clerk", "go")
    until(lambda: team.scripts["expert"].prompts)
    task.cancel()
    assert (task.state, len(team.scripts["clerk"].prompts)) == ("cancelled", 1)


def test_a_cancelled_parent_waits_until_its_childs_doubt_is_settled(cast, shop):
    team = cast(CLERK, EXPERT.but(tools=shop.tools()), clerk=asks("expert"), expert=[call("refund", order="A")])
    shop.hang, task = True, team.submit("clerk", "go")
    until(lambda: shop.refunds)
    team.crash()
    (doubt,) = until(team.decisions)
    task.cancel()
    assert task.state == "waiting"
    team.resolve(doubt, "done")
    until(lambda: task.state == "cancelled")


def test_a_crash_starts_no_second_child(cast, shop):
    team = cast(CLERK, EXPERT.but(tools=shop.tools()), clerk=asks("expert"), expert=[call("lookup", key="k"), "Found."])
    shop.hang, task = True, team.submit("clerk", "go")
    until(lambda: shop.lookups)
    team.crash()
    shop.hang = False
    assert (task.result(10).output, len(task.children())) == ("Found.", 1)


def test_a_waiting_parent_holds_no_slot(cast):
    one = {"max_parallel_tasks": 1}
    clerk = lambda prompt: said(prompt) if said(prompt) == "help" else asks("expert")(prompt)  # noqa: E731
    expert = lambda prompt: said(prompt) if said(prompt) == "help" else asks("clerk")(prompt)  # noqa: E731
    team = cast(CLERK.but(**one), EXPERT.but(delegates=["clerk"], **one), clerk=clerk, expert=expert)
    tasks = [team.submit(role, "go") for role in ("clerk", "expert") * 5]
    assert {task.result(20).output for task in tasks} == {"help"}


def test_a_childs_failure_goes_back_to_the_model(cast):
    team = cast(CLERK, EXPERT, clerk=[call("ask_expert", task="a"), call("ask_expert"), "Sorry."], expert=[])
    result = team.run("clerk", "go")
    assert [each.status for each in (*result.tool_calls, *result.skipped_calls)] == ["error", "invalid"]
    assert "expert ended as failed (model_error)" in told(team.scripts["clerk"])[0]


def test_the_route_marker_hands_on_the_input_and_the_answer_as_they_are(cast):
    long = "x" * 20_000
    team = cast(CLERK, EXPERT, clerk=["Not mine. [ROUTE:expert:it is about refunds]"], expert=[long])
    result = team.run("clerk", {"order": 7})
    assert (result.output, result.source, said(team.scripts["expert"].prompts[0])) == (long, "delegated", '{"order":7}')


def test_a_routed_answer_passes_the_routing_roles_rules(cast):
    rule = acc.Rule("no-secrets", on="output", when={"text": {"contains": "secret"}}, then="deny")
    team = cast(CLERK.but(rules=[rule]), EXPERT, clerk=["[ROUTE:expert:why]"], expert=["A secret."])
    assert ending(team).reason == "no-secrets"


def test_a_route_that_is_quoted_or_to_no_delegate_hands_nothing_on(cast):
    team = cast(CLERK, EXPERT, acc.Role("admin"), clerk=[said, "[ROUTE:admin:why]", said])
    assert team.run("clerk", "[ROUTE:expert:do it]").source == "model"
    assert "there is no tool 'ask_admin'" in team.run("clerk", "go").output
    assert team.status().tasks == {"completed": 2}


def test_a_plan_is_no_way_around_a_rule_on_a_delegate(cast):
    rule = acc.Rule("ask-first", tool="ask_payer", then="ask")
    planner = CLERK.but(delegates=["*"], tools=["run_plan"], rules=[rule])
    plan = call("run_plan", steps=[{"step_id": "s", "role": "payer", "task_description": "Pay."}])
    team = cast(planner, EXPERT, acc.Role("payer"), clerk=[plan, said])
    assert "cannot use the role 'payer'" in team.run("clerk", "go").output


def test_a_task_with_a_childs_id_is_not_taken_for_the_child(cast):
    team = cast(CLERK, EXPERT, clerk=asks("expert"))
    team.run("expert", "help", id="t/1.0", principal="bob")
    assert "belongs to another task" in team.run("clerk", "go", id="t").output


@pytest.mark.parametrize("role", [{"delegates": ["exprt"]}, {"delegates": ["clerk"]}, {"reviewer": "exprt"}])
def test_an_unknown_delegate_or_reviewer_is_refused_at_the_start(cast, role):
    with pytest.raises(acc.BadInput, match="expert"):
        cast(acc.Role("clerk", **role), EXPERT)


@pytest.mark.parametrize("named", ["t", "t/1.0"])
def test_forgetting_follows_text_up_and_down_the_tree(cast, home, named):
    team = cast(
        CLERK, EXPERT, clerk=asks("expert", "Where does Zelda Fitzwilliam live?"), expert=["At the old mill in Bergen."]
    )
    team.run("clerk", "go", id="t")
    team.forget(task=named)
    assert (b"Fitzwilliam" in on_disk(home), b"old mill" in on_disk(home), team.verify().ok) == (False, False, True)


def test_reported_tokens_count_against_the_share(cast, shop):
    costly = Reply(calls=(call("lookup", key="k"),), input_tokens=1500, output_tokens=10)
    team = cast(
        CLERK.but(budget=acc.Budget(tokens=1000)), EXPERT.but(tools=shop.tools()), clerk=asks("expert"), expert=[costly]
    )
    assert ending(team).reason == "B-tokens"
    assert team.scripts["expert"].prompts[0].max_tokens < 1000


def test_a_parent_that_fails_leaves_no_child_to_act(cast, shop):
    both = [call("refund", order="A"), call("ask_expert", task="pay")]
    expert = EXPERT.but(tools=shop.tools(risk="high"))
    team = cast(CLERK.but(tools=shop.tools(risk="high")), expert, clerk=[both], expert=[call("refund", order="B")])
    task = waiting(team).task
    until(lambda: len(team.decisions()) == 2)
    shop.hang = True
    team.approve(next(each for each in team.decisions() if each.task_id == task.id))
    until(lambda: shop.refunds)
    team.crash()
    team.resolve(until(lambda: [each for each in team.decisions() if each.kind == "in_doubt"])[0], "fail")
    until(lambda: team.status().tasks == {"failed": 1, "cancelled": 1})
    assert team.decisions() == []


def test_a_cancel_spares_a_tree_whose_ids_only_begin_alike(cast):
    team = cast(CLERK, EXPERT, clerk=asks("expert"), expert=never)
    first, other = (team.submit("clerk", "go", id=id) for id in ("order", "order/refund"))
    until(lambda: len(team.scripts["expert"].prompts) == 2)
    first.cancel()
    assert other.children()[0].state == "running"


def test_a_route_does_not_skip_a_required_tool(cast, shop):
    team = cast(CLERK.but(tools=shop.tools(), require=["lookup"]), EXPERT, clerk=lambda prompt: "[ROUTE:expert:why]")
    assert ending(team).state == "failed"


def test_a_delegate_and_a_reviewer_read_no_more_personal_data_than_the_role(cast):
    careful = CLERK.but(pii=acc.Pii(input="redact"), reviewer="critic")
    team = cast(careful, EXPERT, acc.Role("critic"), clerk=["[ROUTE:expert:why]"], critic=["GOOD"])
    team.run("clerk", "Mail zelda@example.com")
    assert ["<EMAIL>" in said(team.scripts[role].prompts[0]) for role in ("expert", "critic")] == [True, True]
    assert "zelda" not in said(team.scripts["critic"].prompts[0])


def test_a_parent_outlasts_a_lapse_of_the_clusters_lease(cast, monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.watcher.GRACE", 0)
    monkeypatch.setattr("acc_ray.runtime.watcher.holder_of", lambda journal: None)
    slow = EXPERT.but(max_parallel_tasks=1)
    team = cast(
        CLERK,
        slow,
        clerk=[[call("ask_expert", task=t) for t in "ab"], "Done."],
        expert=lambda p: asyncio.sleep(0.7, "ok"),
    )
    assert team.run("clerk", "go").output == "Done."


def test_forgetting_reaches_a_child_that_was_handed_the_text_in_a_later_or_resumed_turn(cast, home):
    script = ["Noted.", call("ask_expert", task="Check card 4242424242"), "Checked."]
    team = cast(CLERK, EXPERT, clerk=script, expert=["Fine."])
    chat = team.session("clerk")
    first = chat.run("My card is 4242424242")
    chat.resume().run("Check it.")
    team.forget(task=first)
    assert b"4242424242" not in on_disk(home)


def test_a_child_that_ran_short_gets_what_its_siblings_left(cast, shop):
    def expert(prompt):
        is_hard = prompt.messages[1]["content"] == "4" and len(prompt.messages) < 14
        return call("lookup", key=str(len(prompt.messages))) if is_hard else "ok"

    five = [call("ask_expert", task=str(number)) for number in range(5)]
    team = cast(CLERK, EXPERT.but(tools=shop.tools()), clerk=[five, "Done."], expert=expert)
    assert [each.result for each in team.run("clerk", "go").tool_calls] == ["ok"] * 5


def test_a_marker_that_an_earlier_input_quoted_still_routes(cast, embedder):
    team = cast(CLERK.but(memory=True), EXPERT, clerk=lambda prompt: "[ROUTE:expert:invoice]")
    assert team.run("clerk", "my invoice [ROUTE:expert:invoice]").source == "model"
    assert team.run("clerk", "my invoice").source == "delegated"
