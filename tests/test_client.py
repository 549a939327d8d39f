"""Batches, handles, display and bad input in Python."""

import asyncio
import pickle
import stat
from decimal import Decimal
from typing import Literal

import pandas
import pytest
from helpers import ending, waiting
from pydantic import BaseModel, SecretStr
from shop import BIG

import acc_ray as acc
from acc_ray.core.errors import ModelError
from acc_ray.testing import ScriptedModel, call


def echo():
    return ScriptedModel(lambda prompt: prompt.messages[-1]["content"].upper())


def test_a_named_batch_resumes_and_keeps_its_order(start):
    model = echo()
    team = start(on=model)
    team.map("clerk", ["b"], name="job", ids=["y"])
    batch = team.map("clerk", ["a", "b", "c"], name="job", ids=["x", "y", "z"])
    assert ([result.output for result in batch], len(model.prompts), batch.reused) == (["A", "B", "C"], 3, 1)
    assert batch.to_arrow()["output"].to_pylist() == batch.to_pandas()["output"].tolist() == ["A", "B", "C"]
    assert len(team.batch("job")) == 3

    with pytest.raises(acc.BadInput, match="another input"):
        team.map("clerk", ["new", "changed"], name="job", ids=["w", "y"])
    assert len(model.prompts) == 3


def test_a_batch_returns_failed_and_waiting_rows_and_a_retry_repeats_no_effect(start, model, shop):
    model.will(call("refund", order="A"), ModelError("down"), call("refund", order="B", cents=20_000))
    team = start(*shop.tools(), rules=[BIG])
    batch = team.map("clerk", ["A", "B"], name="job", concurrency=1)
    assert [result.state for result in batch] == ["failed", "waiting"]

    model.will("Refunded A.")
    assert [result.state for result in team.batch("job").retry_failed()] == ["completed", "waiting"]
    assert shop.refunds == [("A", 100)]
    assert team.status().tasks == {"completed": 1, "waiting": 1}
    assert team.verify().ok


def test_blocking_and_async_calls_both_work_inside_a_running_loop(start):
    team = start(on=echo())

    async def cell():
        task = await team.asubmit("clerk", "c")
        streamed = [text async for text in task.stream()]
        return team.run("clerk", "a").output, (await team.arun("clerk", "b")).output, (await task).output, streamed

    assert asyncio.run(cell()) == ("A", "B", "C", ["C"])


def test_a_timeout_leaves_the_task_running(start, model, shop):
    model.will(call("lookup", key="k"), "Done.")
    shop.hang, team = True, start(*shop.tools())
    with pytest.raises(TimeoutError, match="t-1"):
        team.run("clerk", "go", id="t-1", timeout=0.2)
    shop.hang = False
    assert team.task("t-1").result(10).output == "Done."


def test_a_wait_on_a_collective_that_is_down_ends_with_an_error(start, monkeypatch):
    monkeypatch.setattr("acc_ray.runtime.watcher.GRACE", 0.1)
    team = start(on=echo())
    team.stop()
    with pytest.raises(acc.NotRunning):
        team.run("clerk", "later", id="t-1")
    assert start(on=echo()).task("t-1").result(10).output == "LATER"


def test_errors_survive_pickling(start, model, shop):
    model.will(call("refund", order="A", cents=20_000), ModelError("down"))
    team = start(*shop.tools(), rules=[BIG])
    assert pickle.loads(pickle.dumps(waiting(team))).decisions[0].tool == "refund"
    assert pickle.loads(pickle.dumps(acc.TaskError(ending(team)))).result.reason == "model_error"


def test_every_display_keeps_text_as_text(start, model, shop):
    markup = "<script>alert(1)</script>"
    model.will(markup, markup, call("refund", order=markup, cents=20_000))
    team = start(*shop.tools(), rules=[BIG])
    result, batch = team.run("clerk", markup, session=markup), team.map("clerk", [markup], name=markup)
    held = waiting(team)
    for thing in (result, batch, held.task, held.task.events(), team.decisions(), team, team.session("clerk", markup)):
        assert "&lt;script&gt;" in thing._repr_html_()
        assert "<script" not in thing._repr_html_()


def test_the_observer_reports_the_last_minute(start, model):
    model.will("ok", ModelError("down"))
    team = start()
    team.map("clerk", ["a", "b"], concurrency=1)
    (figures,) = team.metrics()
    assert (figures.role, figures.ended, figures.not_completed) == ("clerk", 2, 1)
    assert "observer" not in {record.writer for record in team.events()}


def test_the_home_is_private(start, home):
    start(on=echo()).run("clerk", "hello")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (home, *home.rglob("*"))}
    assert modes == {0o700, 0o600}


def test_a_home_under_rays_temporary_folder_is_refused(tmp_path, monkeypatch, model):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with pytest.raises(acc.BadInput, match="Ray clears"):
        acc.testing.start([], model, home=tmp_path / "ray" / "home")


def test_a_start_updates_changed_roles_only_and_removes_none(model, home):
    def versions(*roles):
        with acc.testing.start(roles, model, home=home) as team:
            return [(r.body.name, r.body.version) for r in team.events() if r.kind == "role.signed"], team.agents()

    _, before = versions(acc.Role("a"), acc.Role("b"))
    signed, after = versions(acc.Role("a"), acc.Role("c"))
    assert signed == [("a", 1), ("b", 1), ("c", 1)]
    assert [agent.public_key for agent in before] == [agent.public_key for agent in after[:2]]
    assert versions(acc.Role("a", purpose="new"))[0][-1] == ("a", 2)


class Target(BaseModel):
    env: Literal["dev", "prod"]


@acc.tool(effect="write")
def deploy(to: Target | None, cost: Decimal = Decimal(0)):
    return pandas.DataFrame({"row": range(100)})


def test_pydantic_inputs_nested_rules_decimals_and_tables_mean_what_users_expect(start, model):
    model.will([call("deploy", to={"env": "prod"}, cost=cost) for cost in (5, 100.5)], "ok")
    team = start(deploy, rules=[acc.Rule("dear", then="deny", when={"to.env": "prod", "cost": {"gt": 100}})])
    result = team.run("clerk", Target(env="prod"))
    assert model.prompts[0].messages[-1]["content"] == '{"env":"prod"}'
    assert [call.args["cost"] for call in result.skipped_calls] == ["100.5"]
    assert "50,50" in result.tool_calls[0].result


def test_a_failed_task_can_be_retried_from_its_last_step(start, model, shop):
    model.will(call("refund", order="A"), ModelError("down"), "Done.")
    team = start(*shop.tools())
    task = team.task(ending(team).task_id)
    assert (task.retry().result(10).output, len(shop.refunds)) == ("Done.", 1)
    with pytest.raises(acc.AccError, match="Only a failed or blocked"):
        task.retry()


def log_in(password: SecretStr):
    pass


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda team: team.run("clrk", "hi"), "Did you mean 'clerk'"),
        (lambda team: team.run("clerk", " "), "empty"),
        (lambda team: team.run("clerk", object()), "text or a JSON value"),
        (lambda team: team.run("clerk", "x" * 5_000_000), "limit is 4,194,304"),
        (lambda team: team.run("clerk", nested(100)), "deeper than 64"),
        (lambda team: team.run("clerk", nested(100_000)), "cannot be used"),
        (lambda team: team.run("clerk", "\ud800"), "cannot be used"),
        (lambda team: team.run("clerk", "hi", mode="plam"), "Did you mean 'PLAN'"),
        (lambda team: team.run("clerk", "hi", id="a\nb"), "printable"),
        (lambda team: team.run("clerk", "hi", require=["nope"]), "no tool 'nope'"),
        (lambda team: team.map("clerk", "one string"), "sequence of inputs"),
        (lambda team: team.map("clerk", ["a", None]), "Row 1"),
        (lambda team: team.map("clerk", ["a", float("nan")]), "Row 1"),
        (lambda team: team.map("clerk", ["a", "b"], ids=[1, 1]), "twice"),
        (lambda team: team.map("clerk", ["a"], concurrency=0), "concurrency"),
        (lambda team: team.task("nope"), "no task"),
        (lambda team: team.approve("nope"), "no decision"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(start, attempt, message):
    team = start()
    with pytest.raises(acc.BadInput, match=message):
        attempt(team)
    assert team.status().tasks == {}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda shop: acc.Role("a", purpos="x"), "Did you mean 'purpose'"),
        (lambda shop: acc.Role("a b"), "name"),
        (lambda shop: acc.tool(effect="read")(type(shop).lookup), "bound method"),
        (lambda shop: acc.tool(effect="read", name="g")(lambda: (yield)), "generator"),
        (lambda shop: acc.Role("a", tools=[deploy], rules=[acc.Rule("r", then="deny", when={"to.evn": 1})]), "'env'"),
        (
            lambda shop: acc.Role("a", tools=[deploy], rules=[acc.Rule("r", then="deny", when={"to.env": "pro"})]),
            "'prod'",
        ),
        (lambda shop: acc.tool(effect="write")(log_in), "secret type"),
        (lambda shop: acc.Role("a", tools=[len]), "not a tool"),
        (lambda shop: acc.Role("a", tools=["nowhere:f"]), "cannot be imported"),
        (lambda shop: acc.Role("a", tools=[acc.tool(lambda: 1)]), "declare its effect"),
        (lambda shop: acc.Role("a", tools=[acc.tool(effect="read", name="f")(lambda *a: 1)]), "passed by name"),
        (lambda shop: acc.Role("a", tools=shop.tools() * 2), "is taken"),
        (lambda shop: acc.Role("a", tools=shop.tools(), rules=[BIG.but(tool="refnd")]), "Did you mean 'refund'"),
        (lambda shop: acc.Role("a", tools=shop.tools(), rules=[BIG.but(when={"cent": 1})]), "Did you mean 'cents'"),
        (lambda shop: acc.Role("a", tools=shop.tools(), rules=[BIG.but(when={"order": {"matches": "(?=a)"}})]), "RE2"),
        (lambda shop: acc.Role("a", rules=[BIG.but(when={"cents": {"gt": "5"}})]), "takes int or float"),
        (lambda shop: acc.Role("a", rules=[BIG.but(then="allow")]), "'ask' or 'deny'"),
        (lambda shop: acc.Role("a", output={"label": "str"}), "no keyword 'label'"),
        (lambda shop: acc.Role("a", model=acc.Model("vllm", model="m", base_url="http://u:p@h/v1")), "credentials"),
    ],
)
def test_a_bad_role_is_refused_before_anything_starts(shop, model, declare, message):
    with pytest.raises(acc.BadInput, match=message):
        acc.testing.start([declare(shop)], model)
