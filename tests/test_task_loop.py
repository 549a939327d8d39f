"""Loops, budgets, context, streaming, structured output, and the habits of small models."""

import asyncio
import json
import threading
import time
from typing import Annotated

import pytest
from helpers import ending, kinds, told, until
from pydantic import AfterValidator, BaseModel, Field

import acc_ray as acc
from acc_ray.core.errors import ContextOverflow
from acc_ray.core.prompts import RawCall, Reply, size_of
from acc_ray.testing import ScriptedModel, call


class Ticket(BaseModel):
    topic: str
    urgency: int = Field(ge=1, le=5)


def returning(text, **options):
    @acc.tool(effect="read", **options)
    def fetch(page: int = 0) -> str:
        return text

    return fetch


def test_a_task_calls_a_tool_and_answers(start, model, shop):
    model.will(call("lookup", key="k1"), "It is value-of-k1.")
    team = start(*shop.tools(), purpose="Look keys up.")
    result = team.run("clerk", "Please look up k1")
    assert (result.output, result.state, result.source, result.usage.steps) == (
        "It is value-of-k1.",
        "completed",
        "model",
        2,
    )
    assert [(c.tool, c.args, c.result) for c in result.tool_calls] == [("lookup", {"key": "k1"}, "value-of-k1")]
    assert [m["content"] for m in model.prompts[0].messages] == ["Look keys up.", "Please look up k1"]
    assert "ctx" not in model.prompts[0].tools[1].parameters["properties"]
    assert team.task(result.task_id).result() == result


def test_calls_of_one_reply_run_side_by_side_and_off_the_loop(start, model):
    meeting = threading.Barrier(3, timeout=5)

    @acc.tool(effect="read")
    def meet(who: int) -> int:
        meeting.wait()
        return who

    model.will([call("meet", who=n) for n in range(3)], "Met.")
    start(meet).run("clerk", "go")
    assert told(model) == ["0", "1", "2"]


def test_an_agent_runs_no_more_than_its_limit_at_once_and_the_rest_queue(start):
    running, most = set(), []

    async def reply(prompt):
        running.add(text := prompt.messages[-1]["content"])
        most.append(len(running))
        await asyncio.sleep(0.03)
        running.remove(text)
        return text

    batch = start(on=ScriptedModel(reply), max_parallel_tasks=4).map("clerk", map(str, range(30)))
    assert [result.output for result in batch] == [str(n) for n in range(30)]
    assert max(most) == 4


def test_a_repeated_call_gets_one_warning_and_then_ends_the_task(start):
    runs = []

    @acc.tool(effect="read")
    def broken() -> str:
        runs.append(1)
        raise OSError("down")

    model = ScriptedModel(lambda prompt: Reply("Trying again.", (call("broken"),)))
    result = ending(start(broken, on=model))
    assert [skipped.status for skipped in result.skipped_calls] == ["repeated"] * 2  # so that a retry runs neither
    assert (result.reason, len(runs), result.output, result.partial) == ("loop", 3, "Trying again.", True)
    assert sum("repeated this call" in text for text in told(model)) == 1


def test_a_polling_tool_may_repeat_until_the_budget_ends(start):
    result = ending(
        start(returning("not yet", polling=True), on=ScriptedModel(lambda _: call("fetch")), budget={"steps": 8})
    )
    assert (result.state, result.reason, len(result.tool_calls)) == ("blocked", "B-steps", 8)


def test_the_token_budget_caps_each_call_and_ends_the_task(start, model):
    model.will(*(Reply(calls=(call("fetch", page=n),), input_tokens=50, output_tokens=10) for n in range(9)))
    result = ending(start(returning("x"), budget={"tokens": 100}))
    assert (result.reason, [prompt.max_tokens for prompt in model.prompts]) == ("B-tokens", [100, 40])


def test_the_time_budget_cuts_a_model_call_short(start, model):
    model.will(lambda prompt: asyncio.sleep(60))
    assert ending(start(budget={"seconds": 0.2})).reason == "B-seconds"


def test_a_read_that_times_out_is_an_error_for_the_model(start, model, shop):
    model.will(call("lookup", key="k"), "Sorry.")
    shop.hang = True
    start(acc.tool(effect="read", timeout=0.1)(shop.lookup)).run("clerk", "go")
    assert told(model) == ["Error: lookup gave no result within 0.1 s."]


def test_a_rate_limit_delays_work_and_spends_no_budget(start):
    times = []
    model = ScriptedModel(lambda prompt: times.append(time.monotonic()) or "ok")
    team = start(on=model, setpoints={"rate_limit_rpm": 2}, budget={"seconds": 0.2})
    tasks = [team.submit("clerk", "go") for _ in range(3)]
    until(lambda: len(times) == 2)
    time.sleep(0.5)
    assert ([task.state for task in tasks], len(times)) == (["completed", "completed", "running"], 2)
    tasks[2].cancel()
    assert tasks[2].state == "cancelled"


@pytest.mark.parametrize("megabytes", [1, 4])
def test_a_huge_result_goes_by_reference_and_can_be_read_in_pages(start, model, megabytes):
    text = "x" * megabytes * 10**6 + "the needle"

    def read_the_end(prompt):
        ref = prompt.messages[-1]["content"].split('"')[1]
        assert [tool.name for tool in prompt.tools] == ["fetch", "read_result"]
        return call("read_result", ref=ref, offset=len(text) - 10)

    model.will(call("fetch"), read_the_end, "Found it.")
    team = start(returning(text))
    assert team.run("clerk", "go").output == "Found it."
    assert told(model)[-1].endswith("\nthe needle")
    assert size_of(model.prompts[-1].messages) < 17_000
    assert team.verify().ok


def test_one_task_cannot_read_anothers_long_result(start, model):
    model.will(call("fetch"), "ok")
    team = start(returning("private " * 10_000))
    ref = team.run("clerk", "go", principal="ada").tool_calls[0].result.split('"')[1]
    model.will(call("read_result", ref=ref), "ok")
    team.run("clerk", "go", principal="eve")
    assert "private" not in told(model)[0]


def test_an_overflow_shrinks_the_prompt_once_and_never_resends_it_unchanged(start, model):
    model.will(call("fetch"), ContextOverflow("too long"), "Fits now.")
    team = start(returning("x" * 10_000))
    assert team.run("clerk", "go").output == "Fits now."
    assert size_of(model.prompts[2].messages) <= size_of(model.prompts[1].messages) / 2

    model.will(call("fetch"), ContextOverflow("too long"), ContextOverflow("still"))
    assert ending(team).reason == "context_overflow"
    model.will(ContextOverflow("too long"))
    assert ending(team, "an input is never cut").reason == "context_overflow"
    assert len(model.prompts) == 7


def test_a_known_window_counts_schemas_and_reply_room_and_compacts_the_oldest_turns(start):
    model = ScriptedModel(lambda prompt: "ok")
    small = acc.Model("openai_compat", model="m", base_url="http://m.invalid", context_window=1000, max_tokens=200)
    chat = start(returning("x", description="d" * 600), on=model, model=small).session("clerk")
    for turn in range(6):
        chat.run(f"{turn} " + "y" * 500)
    digest, *whole = [m["content"] for m in model.prompts[-1].messages if m["role"] == "user"]
    assert ([text[0] for text in whole], '{"user":"0 yyy' in digest) == (["4", "5"], True)


def test_a_session_remembers_its_own_principals_turns_only(start):
    model = ScriptedModel(lambda prompt: f"{len(prompt.messages)} messages")
    team = start(on=model)
    team.session("clerk", id="u-42", principal="alice").run("one")
    assert team.session("clerk", id="u-42", principal="eve").run("hello").output == "1 messages"
    chat = team.session("clerk", id="u-42", principal="alice")
    chat.run("two")
    assert [message["content"] for message in chat.messages()] == ["one", "1 messages", "two", "3 messages"]


def test_text_streams_as_it_comes(start):
    task = start(on=ScriptedModel(["one two three four five"], delay=0.08)).submit("clerk", "go")
    pieces = list(task.stream())
    assert len(pieces) > 2
    assert "".join(pieces) == "".join(task.stream()) == "one two three four five"


def test_text_that_was_seen_survives_a_cancel_and_a_client_can_rejoin_from_a_cursor(start):
    team = start(on=ScriptedModel(["word " * 500], delay=0.02))
    task = team.submit("clerk", "go", session="s")
    seen = next(iter(task.stream()))
    cursor = task.events()[-1].seq
    task.cancel()

    result = team.task(task.id).peek()
    assert (result.state, result.partial) == ("cancelled", True)
    assert result.output.startswith(seen)
    assert team.session("clerk", id="s").messages()[-1] == {
        "role": "assistant",
        "content": result.output,
        "partial": True,
    }
    assert list(task.follow(cursor)) == [record for record in task.events() if record.seq > cursor]


def test_a_stream_does_not_stutter_when_its_agent_crashes(start):
    text = " ".join(map(str, range(20)))
    team = start(on=ScriptedModel([text, text], delay=0.02))
    task = team.submit("clerk", "go")
    until(lambda: "model.streamed" in kinds(task))
    team.crash()
    assert "".join(task.stream()) == text


def test_a_structured_answer_is_repaired_with_a_precise_message(start, model):
    model.will("Sure!", {"topic": "fees", "urgency": 9}, '```json\n{"topic": "fees", "urgency": "2"}\n```')
    assert start(output=Ticket).run("clerk", "go").output == Ticket(topic="fees", urgency=2)
    assert "urgency: Input should be less than or equal to 5" in model.prompts[-1].messages[-1]["content"]


def test_repair_is_bounded(start):
    model = ScriptedModel(lambda prompt: "maybe")
    result = ending(start(on=model, output={"enum": ["yes", "no"]}))
    assert (result.reason, result.output, len(model.prompts)) == ("invalid_output", None, 3)


def test_a_schemas_reference_to_a_url_is_never_fetched(start, server):
    with pytest.raises(acc.BadInput, match="outside"):
        start(output={"$ref": f"{server.url}/schema.json"})
    assert server.requests == []


def test_what_was_cut_off_by_length_is_neither_run_nor_passed_off_as_an_answer(start, model, shop):
    model.will(Reply(calls=(call("refund", order="A"),), truncated=True), *[Reply("It was", truncated=True)] * 3)
    result = ending(start(*shop.tools()))
    assert (shop.refunds, result.reason, result.partial) == ([], "truncated", True)


def test_arguments_are_coerced_by_the_schema_before_the_gate_and_everyone_sees_the_same(start, model, shop):
    long_id = "12345678901234567890"
    model.will([call("refund", order=long_id, cents="3"), call("refund", order=int(long_id), cents="20000")], "Done.")
    team = start(*shop.tools(), rules=[acc.Rule("big", when={"cents": {"gt": 10_000}}, then="ask")])
    task = team.submit("clerk", "go")
    (decision,) = until(team.decisions)
    assert decision.args == {"order": long_id, "cents": 20_000}
    team.approve(decision).result(10)
    assert shop.refunds == [(long_id, 3), (long_id, 20_000)]
    assert task.state == "completed"


def test_a_tool_whose_validator_would_show_the_gate_another_value_does_not_run(start, model):
    paid = []

    @acc.tool(effect="write")
    def pay(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]) -> None:
        paid.append(cents)

    model.will(call("pay", cents=5), "Could not.")
    assert (start(pay).run("clerk", "go").skipped_calls[0].status, paid) == ("invalid", [])


def test_a_tool_takes_models_defaults_and_awkward_names(start, model):
    @acc.tool(effect="read")
    def file(ticket: Ticket, schema: str = None, _json: tuple[int, ...] = (1,)) -> dict:  # noqa: RUF013
        return {"urgency": ticket.urgency, "schema": schema, "rest": _json}

    model.will(call("file", ticket={"topic": "t", "urgency": "2"}), "ok")
    start(file).run("clerk", "go")
    assert json.loads(told(model)[0]) == {"urgency": 2, "schema": None, "rest": [1]}


def test_calls_written_as_text_are_recovered_and_gated_and_an_invented_tool_is_named(start, model, shop):
    calls = [("refund", {"order": "Z"}), ("lookup", {"key": "k"}), ("lokup", {})]
    model.will("\n".join(json.dumps({"name": name, "parameters": args}) for name, args in calls), "Done.")
    start(*shop.tools(), rules=[acc.Rule("never-z", when={"order": "Z"}, then="deny")]).run("clerk", "go")
    assert told(model) == [
        "Not run: denied by rule never-z.",
        "value-of-k",
        "Not run: there is no tool 'lokup'. Did you mean 'lookup'?",
    ]


def test_invalid_calls_get_a_bounded_number_of_repairs(start, model, shop):
    model.will(RawCall("lookup", "{broken"), call("lookup", kye="k"), RawCall("lookup", "[" * 100_000))
    result = ending(start(*shop.tools()))
    assert (result.reason, len(model.prompts)) == ("invalid_tool_call", 3)
    assert "key: Field required" in told(model)[1]


def test_an_invented_result_shows_no_call_and_a_task_can_require_one(start, model, shop):
    lie = "Observation: refunded A. Final answer: done."
    model.will(lie, lie, call("refund", order="A"), "Done.", lie, lie, lie)
    team = start(*shop.tools())
    assert team.run("clerk", "go").tool_calls == []
    assert [c.tool for c in team.run("clerk", "go", require=["refund"]).tool_calls] == ["refund"]
    assert ending(team, require=["refund"]).reason == "required_tool"


def test_text_that_cannot_be_encoded_does_not_lose_a_result(start, model):
    model.will(call("fetch"), "ok")
    assert start(returning("bad \udcff byte")).run("clerk", "go").tool_calls[0].result == "bad ? byte"


def test_a_session_far_longer_than_an_unknown_window_goes_on(start):
    model = ScriptedModel(lambda prompt: ContextOverflow("long") if size_of(prompt.messages) > 500 else "ok")
    chat = start(on=model).session("clerk")
    assert {chat.run("y" * 100).output for _ in range(25)} == {"ok"}


def test_a_set_reaches_its_tool(start, model):
    @acc.tool(effect="read")
    def count(ids: set[int]) -> int:
        return len(ids)

    model.will(call("count", ids=[7, 15, 7]), "ok")
    assert start(count).run("clerk", "go").tool_calls[0].result == "2"
